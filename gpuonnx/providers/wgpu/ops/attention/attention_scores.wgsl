{% from "macros.wgsl" import coordinates, offset %}
// The coordinates are the sequence, the head, the query and the key.
fn run(i: i32) {
{{ coordinates("at", "i", "shape", 4) }}
{% if has_sinks %}
    if at3 == params.keys {
        store_scores(i, load_sinks(at1));
        return;
    }
{% endif %}
    var score = load_products(i / params.shape_3 * params.keys + at3) * params.scale;
{% if is_capped %}
    score = params.softcap * hyperbolic_tangent(score / params.softcap);
{% endif %}
{% for name in added %}
    score += load_{{ name }}(0{{ offset("at", name ~ "_stride", 4) }});
{% endfor %}
    let end = load_spans(2 * at0 + 1);
    // A query in the padding stands at its sequence's last token, so that it sees a key.
    let behind = min(load_spans(2 * at0) + at2, end - 1) - at3;
    let is_hidden = at3 >= end || behind >= params.window{{ " || behind < 0" if is_causal }};
    store_scores(i, choose(score, from_bits(0xff800000u), is_hidden));
}
