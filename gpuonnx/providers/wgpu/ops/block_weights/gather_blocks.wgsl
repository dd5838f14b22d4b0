{% from "macros.wgsl" import coordinates, offset %}
{# Bytes hold values of `bits` bits along the last axis. A 4-bit type has a byte for each value. #}
{% macro value(name, prefix) %}
    let {{ name }}_byte = load_{{ name }}({{ prefix }}{{ rank - 1 }} / {{ 8 // bits }}{{ offset(prefix, name ~ "_stride", rank - 1) }});
    let {{ name }}_code = i32({{ name }}_byte >> u32({{ prefix }}{{ rank - 1 }} % {{ 8 // bits }} * {{ bits }}));
    let {{ name }} = (({{ name }}_code - params.least) & params.mask) + params.least;
{%- endmacro %}
// The result has the table's shape, with the indices along the gathered axis.
fn run(i: i32) {
{{ coordinates("at", "i", "shape", rank) }}
    let given = int64_from_{{ I }}(load_indices(at{{ gather_axis }}));
    let index = from_start(i32(given.x), params.size);
    if any(given != int64_from_i32(i32(given.x))) || index < 0 || index >= params.size {
        store_y(i, 0.0);
        return;
    }
{% for axis in range(rank) %}
    let place{{ axis }} = {{ "index" if axis == gather_axis else "at%d" % axis }};
    let block{{ axis }} = place{{ axis }}{{ " / params.block" if axis == quantize_axis }};
{% endfor %}
{{ value("table", "place") }}
{% if has_zeros %}
{{ value("zeros", "block") }}
{% else %}
    let zeros = params.zero;
{% endif %}
    store_y(i, f32(table - zeros) * load_scales(0{{ offset("block", "scales_stride", rank) }}));
}
