// A number that is greatest for the first of the greatest elements, NaN being greater than any.
fn pool_rank_f32(x: f32, at: i32) -> vec2u {
    let size = min(magnitude_bits(x), 0x7f800001u);
    return vec2u(~u32(at), select(0x80000000u + size, 0x80000000u - size, is_negative(x) && !is_nan(x)));
}
fn pool_rank_i32(x: i32, at: i32) -> vec2u { return vec2u(~u32(at), u32(x) ^ 0x80000000u); }
fn pool_rank_u32(x: u32, at: i32) -> vec2u { return vec2u(~u32(at), x); }

// |x| ^ p for p > 0. The built-in is undefined for 0, infinity and NaN.
fn power_of_size(x: f32, p: f32) -> f32 {
    let size = abs_f32(x);
    if p == 1.0 || magnitude_bits(x) == 0u || magnitude_bits(x) >= 0x7f800000u {
        return size;
    }
    return select(select(pow(size, p), sqrt(size), p == 0.5), size * size, p == 2.0);
}
