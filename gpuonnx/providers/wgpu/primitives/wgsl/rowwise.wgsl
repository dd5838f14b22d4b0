{% from "macros.wgsl" import coordinates, offset %}
{# Opens a loop over this lane's elements, and declares the varying stages among the first `count`. #}
{% macro each_element(count, with_operands=false) %}
    for (var k = lane; k < params.length; k += {{ lanes }}) {
        let flat = row * params.length + k;
        let x = load_x(flat);
{% if with_operands and operands %}
{{ coordinates("at", "flat", "size", rank) | indent(4, true) }}
{% for name in operands %}
        let {{ name }} = load_{{ name }}(0{{ offset("at", name ~ "_stride", rank) }});
{% endfor %}
{% endif %}
{% for stage, _ in stages[:count] if stage.name in varying %}
        let {{ stage.name }} = opaque({{ stage.formula }});
{% endfor %}
{% endmacro %}
var<workgroup> of_lanes: array<f32, {{ lanes }}>;
var<workgroup> of_eights: array<f32, {{ lanes // 8 }}>;

// An optimization barrier: without it the compiler would reassociate the arithmetic across stages.
fn opaque(value: f32) -> f32 { return from_bits(bitcast<u32>(value) | params.zero); }

{% for total in stages | map("first") | map(attribute="total") | select | unique %}
fn {{ total }}_lanes(value: f32, lane: i32) -> f32 {
    of_lanes[lane] = value;
    workgroupBarrier();
    if lane < {{ lanes // 8 }} {
        var eight = value;
{% for j in range(1, 8) %}
        eight = {{ total }}_f32(eight, of_lanes[lane + {{ j * lanes // 8 }}]);
{% endfor %}
        of_eights[lane] = eight;
    }
    workgroupBarrier();
    var all_lanes = of_eights[0];
{% for j in range(1, lanes // 8) %}
    all_lanes = {{ total }}_f32(all_lanes, of_eights[{{ j }}]);
{% endfor %}
    return opaque(all_lanes);
}

{% endfor %}
// A workgroup shares a row. What varies along it is computed anew for each total, and never stored.
fn run(row: i32, lane: i32) {
{% for stage, identity in stages %}
{% if stage.total %}
    var {{ stage.name }} = {{ identity }};
{{ each_element(loop.index0) }}        {{ stage.name }} = {{ stage.total }}_f32({{ stage.name }}, {{ stage.formula }});
    }
    {{ stage.name }} = {{ stage.total }}_lanes({{ stage.name }}, lane);
{% elif stage.name not in varying %}
    let {{ stage.name }} = opaque({{ stage.formula }});
{% endif %}
{% endfor %}
{% for name in results if name not in varying %}
    if lane == 0 { store_{{ name }}(row, {{ name }}); }
{% endfor %}
{% if results | select("in", varying) | list %}
{{ each_element(stages | length, true) -}}
{% for name in results if name in varying %}
        store_{{ name }}(flat, {{ name }});
{% endfor %}
    }
{% endif %}
}
