{% extends "gemm.wgsl" %}
{% from "macros.wgsl" import coordinates, offset %}

{% block factors %}
fn left_start(batch: i32, row: i32) -> i32 {
{{ coordinates("at", "batch", "batch", rank) }}
    return row * params.a_stride_0{{ offset("at", "a_batch", rank) }};
}

fn right_start(batch: i32, column: i32) -> i32 {
{% block right_start %}
{{ coordinates("at", "batch", "batch", rank) }}
    return column * params.b_stride_1{{ offset("at", "b_batch", rank) }};
{% endblock %}
}

fn left(start: i32, k: i32) -> {{ T }} { return load_a(start + k * params.a_stride_1); }

fn right(start: i32, k: i32) -> {{ T }} { return load_b(start + k * params.b_stride_0); }
{% endblock %}
