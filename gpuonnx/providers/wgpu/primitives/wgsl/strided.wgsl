{% from "macros.wgsl" import coordinates, offset %}
fn run(i: i32) {
{{ coordinates("at", "i", "size", rank) }}
{% for name in sources %}
    let {{ name }} = load_{{ name }}(params.{{ name }}_offset{{ offset("at", name ~ "_stride", rank) }});
{% endfor %}
    store_result(params.result_offset{{ offset("at", "result_stride", rank) }}, {{ formula }});
}
