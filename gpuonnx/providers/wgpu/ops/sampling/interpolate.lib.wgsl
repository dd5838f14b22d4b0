// Keys' cubic with a = -0.75, factored so that it is exactly 0 at whole distances.
fn cubic_weight(gap: f32) -> f32 {
    let near = (gap - 1.0) * ((1.25 * gap - 1.0) * gap - 1.0);
    return select(-0.75 * (gap - 1.0) * (gap - 2.0) * (gap - 2.0), near, gap <= 1.0);
}

// Mirrors about the centres of the outermost elements, or about their outer edges.
fn mirrored(at: i32, size: i32, about_centres: bool) -> i32 {
    let edge = i32(!about_centres);
    let period = max(2 * (size - 1 + edge), 1);
    let phase = i32(u32(select(at, -at - edge, at < 0)) % u32(period));
    return select(period - edge - phase, phase, phase < size);
}

// The nearest whole number to whole + fraction, or the even one at a tie.
fn nearest_even(whole: i32, fraction: f32) -> i32 {
    return whole + i32(fraction > 0.5 || (fraction == 0.5 && (whole & 1) == 1));
}
