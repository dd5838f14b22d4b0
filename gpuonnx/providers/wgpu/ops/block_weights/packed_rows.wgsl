{% include "packed_weights.wgsl" %}
{% set words, quads = step * bits // 32, 8 // bits %}

// A thread multiplies {{ rows }} rows by one column, {{ step }} weights at a time, and unpacks each word once.
// {{ parts }} neighbours share the column, so that they read neighbouring words. Each stores its own partial sums.
fn run(i: i32, lane: i32) {
    let column = i % params.column_tiles * {{ lanes // parts }} + lane / {{ parts }};
    let part = {{ "lane %% %d" % parts if parts > 1 else 0 }};
    let row = i / params.column_tiles * {{ rows }};
    // Past the edge, a thread repeats the last row or column and stores nothing.
    let line = min(column, params.columns - 1){{ " + load_matrices(row) * params.columns" if chooses }};
{% for r in range(rows) %}
    let start{{ r }} = min(row + {{ r }}, params.rows - 1) / params.sharing * params.steps * {{ step }};
    var total{{ r }} = 0.0;
{% endfor %}
    for (var at = part; at < params.steps; at += {{ parts }}) {
        let block = i32(u32(at) / u32(params.block_steps));
        let zero = zero_point(line, block);
        let scale = load_scales(line * params.blocks + block);
{% for r in range(rows) %}
        var sum{{ r }} = vec4f();
{% endfor %}
{% for w in range(words) %}
        {
            let word = vec4u(load_weights(line * params.line_words + at * {{ words }} + {{ w }}));
{% for q in range(quads) %}
            let shifts{{ q }} = vec4u(0u, {{ bits }}u, {{ 2 * bits }}u, {{ 3 * bits }}u) + {{ 4 * bits * q }}u;
            let w{{ q }} = (vec4f(vec4i((word >> shifts{{ q }}) & vec4u({{ 2 ** bits - 1 }}u))) - zero) * scale;
{% for r in range(rows) %}
            sum{{ r }} += w{{ q }} * four(start{{ r }} + at * {{ step }} + {{ 4 * (w * quads + q) }});
{% endfor %}
{% endfor %}
        }
{% endfor %}
{% for r in range(rows) %}
        total{{ r }} += (sum{{ r }}.x + sum{{ r }}.y) + (sum{{ r }}.z + sum{{ r }}.w);
{% endfor %}
    }
{% for r in range(rows) %}
    if column < params.columns && row + {{ r }} < params.rows {
        store_sums(((row + {{ r }}) * params.columns + column) * {{ parts }} + part, total{{ r }});
    }
{% endfor %}
}

fn four(at: i32) -> vec4f { return vec4f(load_x(at), load_x(at + 1), load_x(at + 2), load_x(at + 3)); }
