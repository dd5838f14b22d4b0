{% extends "gemm.wgsl" %}

{% block factors %}
fn left_start(batch: i32, row: i32) -> i32 { return (batch * params.rows + row) * params.line; }

// Where the column starts, and how many of its rows belong to the sequence.
fn right_start(batch: i32, column: i32) -> vec2i {
    return vec2i(batch * params.length * params.width + column, load_spans(2 * (batch / params.heads) + 1));
}

fn left(start: i32, k: i32) -> f32 { return load_weights(start + k); }

// Padding may hold NaN, which a weight of zero would not remove.
fn right(start: vec2i, k: i32) -> f32 { return choose(0.0, load_values(start.x + k * params.width), k < start.y); }
{% endblock %}
