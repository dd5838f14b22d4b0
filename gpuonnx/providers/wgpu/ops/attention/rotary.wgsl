// [batch, heads, tokens, size]. Pairs of the first 2 * params.pairs values of each head are turned.
fn run(i: i32) {
    let place = i % params.size;
    var y = load_x(i);
    if place < 2 * params.pairs {
{% if interleaved %}
        let pair = place / 2;
        let is_first = place % 2 == 0;
        let apart = 1;
{% else %}
        let pair = place % params.pairs;
        let is_first = place < params.pairs;
        let apart = params.pairs;
{% endif %}
        let row = i / params.size;
        let position = load_positions(row / params.tokens / params.heads * params.tokens + row % params.tokens);
        let angle = position * params.columns + pair;
        let other = load_x(i + select(-apart, apart, is_first)) * load_sines(angle);
        y = y * load_cosines(angle) + choose(other, -other, is_first);
    }
    store_y(i, y);
}
