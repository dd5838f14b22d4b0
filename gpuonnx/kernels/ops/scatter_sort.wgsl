// Merges sorted runs of `length` keys, `ways` at a time. Each key finds its own place, and ties keep their order.
fn run(i: i32) {
    let key = load_keys(i);
    let own = i - i % params.length;
    let first = i - i % (params.length * params.ways);
    let end = min(first + params.length * params.ways, params.count);
    var place = first + i - own;
    for (var start = first; start < end; start += params.length) {
        if start != own {
            place += first_key_from(key + i32(start < own), start, min(start + params.length, end)) - start;
        }
    }
    store_merged_keys(place, key);
    store_merged_order(place, select(load_order(i), i, params.length == 1));
}
