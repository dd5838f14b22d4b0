// Each element of the result looks up its own updates, so no two threads write to one place.
fn run(i: i32) {
    let key = uint64_from_i32(i / params.inner);
{% if combine %}
    let row = keys_before(key, 0, params.count, false);
{% else %}
    let row = keys_before(key, 0, params.count, true) - 1;  // the last update wins
{% endif %}
    var value = load_x(i);
    if row >= 0 && row < params.count && load_keys(row).x == key.x {
        let update = load_rows(row * params.inner + i % params.inner);
        value = {{ combine ~ "(value, update)" if combine else "update" }};
    }
    store_y(i, value);
}
