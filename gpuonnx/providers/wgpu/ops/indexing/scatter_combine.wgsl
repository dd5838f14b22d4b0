// One level of a tree over the rows of equal key. A row that starts a key or a span accumulates the rest of the span,
// whose own threads do nothing.
fn run(i: i32) {
    let row = i / params.inner;
    let key = load_keys(row).x;
    if row % params.span != 0 && load_keys(row - 1).x == key {
        return;
    }
    var total = load_rows(i);
    let end = min(row - row % params.span + params.span, params.count);
    for (var other = row - row % params.step + params.step; other < end; other += params.step) {
        if load_keys(other).x != key {
            break;
        }
        total = {{ combine }}(total, load_rows(i + (other - row) * params.inner));
    }
    store_rows(i, total);
}
