{# A child template says where the factors lie, in the block `factors`:
     fn left_start(batch, row) and fn right_start(batch, column) return whatever does not depend on k;
     fn left(start, k) and fn right(start, k) return the factors of term k. #}
{% macro prologue() %}
    let column_tile = i % params.column_tiles;
    let row_tile = i / params.column_tiles % params.row_tiles;
    let batch = i / params.column_tiles / params.row_tiles % params.batches;
    let part = i / params.column_tiles / params.row_tiles / params.batches;
    let first = params.start + part * params.run;
    let end = min(first + params.run, params.depth);
{%- endmacro %}
{% include "gemm_shared.wgsl" if tile.lanes else "gemm_registers.wgsl" %}


{% block factors %}{% endblock %}

// Where these columns start in the result, [parts, samples, batches, rows, width]; -1 past the edge.
fn places_of(part: i32, batch: i32, columns: vec4i) -> vec4i {
    let samples = vec4i(vec4u(columns) / u32(params.width));
    let before = part * params.columns + samples * params.width;
    let places = (before * params.batches + batch * params.width) * params.rows + columns - samples * params.width;
    return select(places, vec4i(-1), columns >= vec4i(params.columns));
}

fn finish(first: i32, batch: i32, row: i32, places: vec4i, sums: vec4<{{ T }}>) {
    if row >= params.rows {
        return;
    }
    let at = max(places, vec4i()) + row * params.width;
    var totals = sums;
    if params.start > 0 {
        totals += vec4(load_result(at.x), load_result(at.y), load_result(at.z), load_result(at.w));
    }
{% if has_bias %}
    if first == 0 {
        totals += load_bias(batch * params.rows + row);
    }
{% endif %}
{% for c in "xyzw" %}
    if places.{{ c }} >= 0 { store_result(at.{{ c }}, totals.{{ c }}); }
{% endfor %}
}
