{% extends "toolkit/product.wgsl" %}
{% from "toolkit/macros.wgsl" import coordinates, offset %}

{% block locate %}
{{ coordinates("at", "batch", "batch", rank) }}
    let a_first = 0{{ offset("at", "a_batch", rank) }};
{% block b_matrix %}
    let b_matrix = 0{{ offset("at", "b_batch", rank) }};
{% endblock %}
    let b_first = b_matrix + column * params.b_stride_1;
{% for r in range(tile_rows) %}
    let a_row{{ r }} = a_first + row{{ r }} * params.a_stride_0;
{% endfor %}
{% endblock %}

{% block factors %}
            let b_at = b_first + k * params.b_stride_0;
            let b = vec4(load_b(b_at.x), load_b(b_at.y), load_b(b_at.z), load_b(b_at.w));
            let a_step = k * params.a_stride_1;
{% for r in range(tile_rows) %}
            let a{{ r }} = load_a(a_row{{ r }} + a_step);
{% endfor %}
{% endblock %}
