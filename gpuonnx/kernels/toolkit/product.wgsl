{# A child template sets up its indices in `locate`, and declares `a<row>` and the vec4 `b` in `factors`. #}
// Each thread keeps {{ tile_rows }} rows by 4 columns in registers. Its columns lie `column_tiles` apart,
// so that neighbouring threads read neighbouring elements.
fn run(i: i32) {
    let batch = i / params.column_tiles / params.row_tiles;
    let first_row = i / params.column_tiles % params.row_tiles * {{ tile_rows }};
    let columns = i % params.column_tiles + vec4i(0, 1, 2, 3) * params.column_tiles;
    // Past the edge, a thread repeats the last row or column and stores nothing.
    let column = min(columns, vec4i(params.columns - 1));
{% for r in range(tile_rows) %}
    let row{{ r }} = min(first_row + {{ r }}, params.rows - 1);
    var total{{ r }} = vec4<{{ T }}>();
{% endfor %}
{% block locate %}{% endblock %}
    // Summing in blocks keeps the rounding error of a long sum small.
    for (var block = params.start; block < params.end; block += 128) {
{% for r in range(tile_rows) %}
        var sum{{ r }} = vec4<{{ T }}>();
{% endfor %}
        let block_end = min(block + 128, params.end);
        for (var k = block; k < block_end; k++) {
{% block factors %}{% endblock %}
{% for r in range(tile_rows) %}
            sum{{ r }} += a{{ r }} * b;
{% endfor %}
        }
{% for r in range(tile_rows) %}
        total{{ r }} += sum{{ r }};
{% endfor %}
    }
{% for r in range(tile_rows) %}
    finish(batch, first_row + {{ r }}, columns, total{{ r }});
{% endfor %}
}

fn finish(batch: i32, row: i32, columns: vec4i, totals: vec4<{{ T }}>) {
    let first = (batch * params.rows + row) * params.columns;
{% for c in "xyzw" %}
    if row < params.rows && columns.{{ c }} < params.columns {
        let at = first + columns.{{ c }};
        store_result(at, totals.{{ c }} + select({{ T }}(), load_result(at), params.start > 0));
    }
{% endfor %}
}
