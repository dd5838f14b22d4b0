// The columns of a state matrix never mix, so each thread carries one of them through the tokens.
fn run(i: i32) {
    let column = i % params.d_v;
    let head = i / params.d_v % params.heads;
    let sample = i / params.d_v / params.heads;
    let top = i / params.d_v * params.d_k * params.d_v + column;
    let key_head = head / (params.heads * params.d_k / params.key_width);
    for (var token = sample * params.steps + params.start; token < sample * params.steps + params.end; token++) {
        let key = token * params.key_width + key_head * params.d_k;
        var recalled = 0.0;
        for (var k = 0; k < params.d_k; k++) {
            let at = top + k * params.d_v;
{% if "decay" in bound %}
            let rate = select(head * params.d_k + k, head, params.decay_width == params.heads);
            store_state(at, load_state(at) * exponential(load_decay(token * params.decay_width + rate)));
{% endif %}
            recalled += load_state(at) * load_key(key + k);
        }
        var update = load_value(token * params.value_width + head * params.d_v + column);
{% if "beta" in bound %}
        update = load_beta(token * params.beta_width + head % params.beta_width) * (update - recalled);
{% endif %}
        for (var k = 0; k < params.d_k; k++) {
            let at = top + k * params.d_v;
            store_state(at, load_state(at) + load_key(key + k) * update);
{% if "states" in bound %}
            store_states(((token * params.heads + head) * params.d_k + k) * params.d_v + column, load_state(at));
{% endif %}
        }
        for (var reader = 0; reader < params.readers; reader++) {
            let query = token * params.query_width + (key_head * params.readers + reader) * params.d_k;
            var total = 0.0;
            for (var k = 0; k < params.d_k; k++) {
                total += load_query(query + k) * load_state(top + k * params.d_v);
            }
            let output_head = (token * params.heads + head) * params.readers + reader;
            store_output(output_head * params.d_v + column, params.scale * total);
        }
    }
}
