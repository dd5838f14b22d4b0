{% extends "toolkit/product.wgsl" %}

{# Rows are a group's filters and their taps, columns are input positions, and k runs over its channels. #}
{% block locate %}
    let first_channel = batch * params.channels;
    let first_weight = batch % params.groups * params.channels * params.rows;
{% endblock %}

{% block factors %}
            let x_at = (first_channel + k) * params.columns + column;
            let b = vec4(load_x(x_at.x), load_x(x_at.y), load_x(x_at.z), load_x(x_at.w));
{% for r in range(tile_rows) %}
            let a{{ r }} = load_w(first_weight + k * params.rows + row{{ r }});
{% endfor %}
{% endblock %}
