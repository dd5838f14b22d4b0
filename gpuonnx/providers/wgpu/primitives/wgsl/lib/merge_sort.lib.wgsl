fn sort_key_f32(x: f32) -> vec2u {
    let size = magnitude_bits(x);
    let key = select(0x80000000u + size, 0x80000000u - size, is_negative(x));
    return vec2u(select(key, 0xffffffffu, is_nan(x)), 0u);
}
fn sort_key_i32(x: i32) -> vec2u { return vec2u(u32(x) ^ 0x80000000u, 0u); }
fn sort_key_u32(x: u32) -> vec2u { return vec2u(x, 0u); }
fn sort_key_bool(x: bool) -> vec2u { return vec2u(u32(x), 0u); }
fn sort_key_int64(x: vec2u) -> vec2u { return vec2u(x.x, x.y ^ 0x80000000u); }
fn sort_key_uint64(x: vec2u) -> vec2u { return x; }

// How many of the ascending keys from `start` to `end` go before `key`. The shader binds them as `keys`.
fn keys_before(key: vec2u, start: i32, end: i32, after_equals: bool) -> i32 {
    var low = start;
    var high = end;
    while low < high {
        let middle = low + (high - low) / 2;
        let other = load_keys(middle);
        if less_uint64(other, key) || (after_equals && equal_uint64(other, key)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low - start;
}
