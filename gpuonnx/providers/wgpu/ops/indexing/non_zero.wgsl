// `counts` has the number of flags up to and including each position.
fn run(i: i32) {
    if load_flags(i) != 0 {
        store_positions(load_counts(i) - 1, i);
    }
}
