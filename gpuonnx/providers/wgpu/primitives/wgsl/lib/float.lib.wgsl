{# Bit tests replace comparisons, because shader compilers assume that there is no NaN. #}
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }

fn is_inf(x: f32) -> bool { return magnitude_bits(x) == 0x7f800000u; }

fn is_finite(x: f32) -> bool { return magnitude_bits(x) < 0x7f800000u; }

fn is_negative(x: f32) -> bool { return bitcast<u32>(x) >= 0x80000000u; }

fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }

fn infinity() -> f32 { return from_bits(0x7f800000u); }

fn with_sign(x: f32, negative: bool) -> f32 {
    return from_bits(magnitude_bits(x) | select(0u, 0x80000000u, negative));
}

// Selects on the bits: a float select may be compiled to a min or max, which drops NaN.
fn choose(otherwise: f32, chosen: f32, condition: bool) -> f32 {
    return from_bits(select(bitcast<u32>(otherwise), bitcast<u32>(chosen), condition));
}

// `result`, or NaN where `x` is NaN.
fn keep_nan(x: f32, result: f32) -> f32 { return choose(result, x, is_nan(x)); }

// |x| is mantissa_of(x) * 2^exponent_of(x), for subnormals too.
fn mantissa_of(x: f32) -> u32 { return magnitude_bits(x) - (u32(exponent_of(x) + 149) << 23u); }

fn exponent_of(x: f32) -> i32 { return max(i32(magnitude_bits(x) >> 23u), 1) - 150; }

// ldexp for any exponent. `x` must not be subnormal; a subnormal result is truncated.
fn times_power_of_two(x: f32, exponent: i32) -> f32 {
    let biased = min(exponent_of(x) + 150 + exponent, 255);
    let normal = min((u32(biased - 1) << 23u) + mantissa_of(x), 0x7f800000u);
    let size = select(normal, mantissa_of(x) >> u32(clamp(1 - biased, 0, 31)), biased < 1);
    return choose(with_sign(from_bits(size), is_negative(x)), x, !is_finite(x) || magnitude_bits(x) == 0u);
}

// unpack2x16float may flush subnormals.
fn decode_half(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    var wide = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    if size < 0x400u {
        wide = bitcast<u32>(f32(size) * 0x1p-24f);
    }
    return from_bits(wide | ((bits & 0x8000u) << 16u));
}

// Rounds to nearest even. pack2x16float leaves the rounding, and values out of range, to the driver.
fn encode_half(x: f32) -> u32 {
    let size = magnitude_bits(x);
    var bits = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    if size < 0x38800000u {
        bits = u32(round(abs(x) * 0x1p24f));
    }
    return select(bits, 0x7e00u, is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn encode_bfloat(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}
