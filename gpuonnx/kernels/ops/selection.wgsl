// `keys` counts the non-zero elements up to each position, so the i-th lies where it first reaches i + 1.
fn run(i: i32) {
    store_positions(i, first_key_from(i + 1, 0, params.count));
}
