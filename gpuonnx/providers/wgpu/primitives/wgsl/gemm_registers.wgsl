// Each thread keeps {{ tile.rows }} rows by 4 columns in registers. Its columns lie `column_tiles` apart,
// so that neighbouring threads read neighbouring elements.
fn run(i: i32) {
{{ prologue() }}
    let columns = column_tile + vec4i(0, 1, 2, 3) * params.column_tiles;
    // Past the edge, a thread repeats the last row or column and stores nothing.
{% for c in "xyzw" %}
    let right_{{ c }} = right_start(batch, min(columns.{{ c }}, params.columns - 1));
{% endfor %}
{% for r in range(tile.rows) %}
    let left{{ r }} = left_start(batch, min(row_tile * {{ tile.rows }} + {{ r }}, params.rows - 1));
    var total{{ r }} = vec4<{{ T }}>();
{% endfor %}
    // Summing in blocks keeps the rounding error of a long sum small.
    for (var block = first; block < end; block += 128) {
{% for r in range(tile.rows) %}
        var sum{{ r }} = vec4<{{ T }}>();
{% endfor %}
        let block_end = min(block + 128, end);
        for (var k = block; k < block_end; k++) {
            let b = vec4(right(right_x, k), right(right_y, k), right(right_z, k), right(right_w, k));
{% for r in range(tile.rows) %}
            sum{{ r }} += left(left{{ r }}, k) * b;
{% endfor %}
        }
{% for r in range(tile.rows) %}
        total{{ r }} += sum{{ r }};
{% endfor %}
    }
    let places = places_of(part, batch, columns);
{% for r in range(tile.rows) %}
    finish(first, batch, row_tile * {{ tile.rows }} + {{ r }}, places, total{{ r }});
{% endfor %}
}
