// [batch, heads, length, size]: each sequence's past rows, then its new ones, then zeros.
fn run(i: i32) {
    let row = i / params.size % params.length;
    let head = i / params.size / params.length;
    let token = row - load_spans(2 * (head / params.heads));
    var value = 0.0;
    if token >= 0 && token < params.tokens {
        value = load_fresh((head * params.tokens + token) * params.size + i % params.size);
    }
{% if has_past %}
    if token < 0 && row < params.cached {
        value = load_past((head * params.cached + row) * params.size + i % params.size);
    }
{% endif %}
    store_cache(i, value);
}
