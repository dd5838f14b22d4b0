{# <to>_from_<from> for every pair of WGSL types. Floats truncate; integers wrap. #}
{% for T in ["f32", "i32", "u32", "bool", "int64", "uint64"] %}
fn {{ T }}_from_{{ T }}(x: {{ T }}) -> {{ T }} { return x; }
{% endfor %}

{% for to, from in [("f32", "i32"), ("f32", "u32"), ("f32", "bool"), ("i32", "u32"), ("i32", "bool"),
                    ("u32", "i32"), ("u32", "bool"), ("bool", "i32"), ("bool", "u32"), ("i32", "f32")] %}
fn {{ to }}_from_{{ from }}(x: {{ from }}) -> {{ to }} { return {{ to }}(x); }
{% endfor %}
fn u32_from_f32(x: f32) -> u32 { return select(u32(x), u32(i32(x)), x < 0.0); }
fn bool_from_f32(x: f32) -> bool { return magnitude_bits(x) != 0u; }

{% for T in ["int64", "uint64"] %}
fn {{ T }}_from_i32(x: i32) -> vec2u { return vec2u(u32(x), u32(x >> 31u)); }
fn {{ T }}_from_u32(x: u32) -> vec2u { return vec2u(x, 0u); }
fn {{ T }}_from_bool(x: bool) -> vec2u { return vec2u(u32(x), 0u); }
fn i32_from_{{ T }}(x: vec2u) -> i32 { return i32(x.x); }
fn u32_from_{{ T }}(x: vec2u) -> u32 { return x.x; }
fn bool_from_{{ T }}(x: vec2u) -> bool { return (x.x | x.y) != 0u; }
fn {{ T }}_from_f32(x: f32) -> vec2u {
    let high = floor(abs(x) * 0x1p-32f);
    let size = vec2u(u32(abs(x) - high * 0x1p32f), u32(high));
    return select(size, neg_int64(size), x < 0.0);
}
{% endfor %}
fn int64_from_uint64(x: vec2u) -> vec2u { return x; }
fn uint64_from_int64(x: vec2u) -> vec2u { return x; }
// Rounds once: the bits below the leading 32 count only as "not all zero".
fn f32_from_uint64(x: vec2u) -> f32 {
    let spare = countLeadingZeros(x.y) & 31u;
    let leading = (x.y << spare) | ((x.x >> 1u) >> (31u - spare)) | u32((x.x << spare) != 0u);
    return select(f32(leading) * from_bits((159u - spare) << 23u), f32(x.x), x.y == 0u);
}
fn f32_from_int64(x: vec2u) -> f32 { return with_sign(f32_from_uint64(abs_int64(x)), i32(x.y) < 0); }
