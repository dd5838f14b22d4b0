{% extends "gemm.wgsl" %}

{% block factors %}
{% include "packed_weights.wgsl" %}

fn left_start(batch: i32, row: i32) -> i32 { return (batch / params.sharing + row) * params.depth; }

fn right_start(batch: i32, column: i32) -> i32 { return column{{ " + load_matrices(batch) * params.columns" if chooses }}; }

fn left(start: i32, k: i32) -> f32 { return load_x(start + k); }

fn right(line: i32, k: i32) -> f32 {
    let block = {{ "load_groups(k)" if has_groups else "i32(u32(k) / u32(params.block))" }};
    let byte = load_weights(line * params.line_bytes + i32(u32(k) / {{ 8 // bits }}u));
    let code = (byte >> (u32(k) % {{ 8 // bits }}u * {{ bits }}u)) & {{ 2 ** bits - 1 }}u;
    return (f32(code) - zero_point(line, block)) * load_scales(line * params.blocks + block);
}
{% endblock %}
