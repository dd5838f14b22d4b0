{# For each factor: its name, its axis, its vectors for each k, and whether neighbours load along k. #}
{% set operands = [("left", "row", tile.rows // 4, along_depth[0]), ("right", "column", tile.columns // 4, along_depth[1])] %}
{% set down, across = tile.rows // tile.thread_rows, tile.columns // tile.thread_columns %}
{% set row_vectors, column_vectors = range(tile.thread_rows // 4), range(tile.thread_columns // 4) %}
{# Each thread's share of the next step's factors, as <operand>_next<j>. #}
{% macro load(start, declare) %}
{% for operand, axis, vectors, along in operands %}
{% for j in range(vectors * tile.step // lanes) %}
{% set k = "%s + %s_k + %d" % (start, operand, 0 if along else j * lanes // vectors) %}
        {{ declare }}{{ operand }}_next{{ j }} = select(vec4<{{ T }}>(), vec4(
{% for c in "xyzw" %}
            {{ operand }}({{ operand }}{{ j if along else 0 }}{{ c }}, min({{ k }}, end - 1)),
{% endfor %}
        ), {{ k }} < end);
{% endfor %}
{% endfor %}
{%- endmacro %}
// A workgroup computes {{ tile.rows }} rows by {{ tile.columns }} columns, {{ tile.step }} terms at a time. A vector's elements lie a
// quarter of the tile apart, so that neighbouring threads read and write neighbouring elements. The spare
// vector after each k spreads a column over the memory banks.
{% for operand, axis, vectors, along in operands %}
var<workgroup> {{ operand }}_tile: array<vec4<{{ T }}>, {{ tile.step * (vectors + 1) }}>;
{% endfor %}

fn run(i: i32, lane: i32) {
{{ prologue() }}
{% for operand, axis, vectors, along in operands %}
    let {{ operand }}_k = i32(u32(lane) {{ "%% %du" % tile.step if along else "/ %du" % vectors }});
    let {{ operand }}_vector = i32(u32(lane) {{ "/ %du" % tile.step if along else "%% %du" % vectors }});
    let first_{{ axis }} = {{ axis }}_tile * {{ 4 * vectors }};
{% for j in range(vectors * tile.step // lanes if along else 1) %}
{% for c in "xyzw" %}
{% set at = j * lanes // tile.step + loop.index0 * vectors %}
    let {{ operand }}{{ j }}{{ c }} = {{ operand }}_start(batch, min(first_{{ axis }} + {{ operand }}_vector + {{ at }}, params.{{ axis }}s - 1));
{% endfor %}
{% endfor %}
{% endfor %}
    let y = u32(lane) / {{ across }}u % {{ down }}u;
    let x = u32(lane) % {{ across }}u;
{% for r in row_vectors %}{% for c in "xyzw" %}{% for v in column_vectors %}
    var sum{{ r }}{{ c }}{{ v }} = vec4<{{ T }}>();
{% endfor %}{% endfor %}{% endfor %}
{{ load("first", "var ") }}
    for (var k = first; k < end; k += {{ tile.step }}) {
{% for operand, axis, vectors, along in operands %}
{% for j in range(vectors * tile.step // lanes) %}
{% set ahead = j * lanes // tile.step if along else j * lanes // vectors * (vectors + 1) %}
        {{ operand }}_tile[{{ operand }}_k * {{ vectors + 1 }} + {{ operand }}_vector + {{ ahead }}] = {{ operand }}_next{{ j }};
{% endfor %}
{% endfor %}
        workgroupBarrier();
        // These loads are under way while the products are computed.
{{ load("k + %d" % tile.step, "") }}
{% for term in range(tile.step) %}
        {
{% for v in column_vectors %}
            let b{{ v }} = right_tile[x + {{ term * (tile.columns // 4 + 1) + v * across }}u];
{% endfor %}
{% for r in row_vectors %}
            let a{{ r }} = left_tile[y + {{ term * (tile.rows // 4 + 1) + r * down }}u];
{% for c in "xyzw" %}
           {% for v in column_vectors %} sum{{ r }}{{ c }}{{ v }} += a{{ r }}.{{ c }} * b{{ v }};{% endfor %}

{% endfor %}
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }
{% for v in column_vectors %}
    let places{{ v }} = places_of(part, batch, first_column + i32(x) + {{ v * across }} + vec4i(0, 1, 2, 3) * {{ tile.columns // 4 }});
{% for r in row_vectors %}
{% for c in "xyzw" %}
    finish(first, batch, first_row + i32(y) + {{ r * down + loop.index0 * tile.rows // 4 }}, places{{ v }}, sum{{ r }}{{ c }}{{ v }});
{% endfor %}
{% endfor %}
{% endfor %}
}
