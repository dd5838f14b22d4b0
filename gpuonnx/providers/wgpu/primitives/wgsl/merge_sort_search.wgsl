fn run(i: i32) {
    store_places(i, keys_before(load_sought(i), 0, params.length, params.after_equals != 0));
}
