// [outer, length, inner] to [outer, k, inner], by the first k of each row of `order`, [outer, inner, length].
fn run(i: i32) {
    let inner = i % params.inner;
    let outer = i / params.inner / params.k;
    let index = load_order((outer * params.inner + inner) * params.length + i / params.inner % params.k);
    store_values(i, load_x((outer * params.length + index) * params.inner + inner));
    store_indices(i, int64_from_i32(index));
}
