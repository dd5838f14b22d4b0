// The floor of (high * 2^32 + low) / count, whose dividend has 96 bits.
fn wide_floor_mean(high: vec2u, low: vec2u, count: i32) -> vec2u {
    let divisor = int64_from_i32(count);
    let lifted = select(high, sub_int64(high, int64_from_i32(count - 1)), i32(high.y) < 0);
    let whole = div_int64(lifted, divisor);
    let rest = sub_int64(high, mul_int64(whole, divisor));
    return add_int64(vec2u(0u, whole.x), div_uint64(add_uint64(vec2u(0u, rest.x), low), divisor));
}

// `shrunk` is the sum of the terms over 2^32, which serves where their own sum overflows.
fn mean_of_sums(total: f32, shrunk: f32, count: i32) -> f32 {
    return choose(shrunk * (0x1p32f / f32(count)), total / f32(count), is_finite(total));
}
