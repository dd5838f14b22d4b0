// Each element of the result looks up its own updates, so no two threads write to one place.
fn run(i: i32) {
    let key = i / params.inner;
{% if combine %}
    let row = first_key_from(key, 0, params.count);
{% else %}
    let row = first_key_from(key + 1, 0, params.count) - 1;  // the last update wins
{% endif %}
    var value = load_x(i);
    if row >= 0 && row < params.count && load_keys(row) == key {
        let update = load_rows(row * params.inner + i % params.inner);
        value = {{ combine ~ "(value, update)" if combine else "update" }};
    }
    store_y(i, value);
}
