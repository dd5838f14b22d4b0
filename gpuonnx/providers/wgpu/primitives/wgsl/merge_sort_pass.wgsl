// Merges neighbouring sorted runs of `width` keys. Each key finds its own place by a search of the other run.
fn run(i: i32) {
    let at = i % params.length;
    let row = i - at;
    let own = at - at % params.width;
    let other = own ^ params.width;
    let key = load_keys(i);
    // Equal keys of the left run go first, which makes the sort stable.
    let passed = keys_before(key, row + other, row + min(other + params.width, params.length), other < own);
    let place = row + min(own, other) + at - own + passed;
    store_merged_keys(place, key);
    store_merged_origins(place, load_origins(i));
}
