{% extends "gemm.wgsl" %}

{# Batches are groups, rows a group's filters and their taps, and columns input positions. k runs over channels. #}
{% block factors %}
fn left_start(group: i32, row: i32) -> i32 { return group * params.depth * params.rows + row; }

fn right_start(group: i32, column: i32) -> i32 {
    return (column / params.width * params.batches + group) * params.depth * params.width + column % params.width;
}

fn left(start: i32, k: i32) -> {{ T }} { return load_w(start + k * params.rows); }

fn right(start: i32, k: i32) -> {{ T }} { return load_x(start + k * params.width); }
{% endblock %}
