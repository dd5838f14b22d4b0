{% from "macros.wgsl" import coordinates, offset %}
// Each address has a part from its own coordinates, and a part from its tuple of indices.
fn run(i: i32) {
{{ coordinates("at", "i", "shape", rank) }}
    var address = 0{{ offset("at", "own_stride", rank) }};
{% for k in range(width) %}
    let index{{ k }} = i32_from_{{ I }}(load_indices(i * {{ width }} + {{ k }}));
    address += from_start(index{{ k }}, params.size_{{ k }}) * params.stride_{{ k }};
{% endfor %}
    store_addresses(i, address);
}
