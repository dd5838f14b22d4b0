// Elements are divided by the largest magnitude among them, so that their powers cannot overflow.
fn is_usable_scale(largest: f32) -> bool { return bitcast<u32>(largest) - 0x800000u < 0x7f000000u; }

fn norm_term(x: f32, largest: f32, p: f32) -> f32 {
    return select(0.0, power(div_f32(abs(x), largest), p), is_usable_scale(largest));
}

fn norm_of_terms(total: f32, largest: f32, p: f32) -> f32 {
    return choose(max_f32(largest, 0.0), largest * power(total, 1.0 / p), is_usable_scale(largest));
}
