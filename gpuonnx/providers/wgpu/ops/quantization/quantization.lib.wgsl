// ONNX does not say what NaN becomes. Here, as in onnxruntime, it is the least value.
fn quantized(x: f32, zero: i32, least: i32, greatest: i32) -> i32 {
    return select(clamp(i32(round(clamp(x, -1e6, 1e6))) + zero, least, greatest), least, is_nan(x));
}

fn dynamic_scale(least: f32, greatest: f32) -> f32 {
    let span = max_f32(greatest, 0.0) - min_f32(least, 0.0);
    return choose(exact_quotient(span, 255.0), 1.0, magnitude_bits(span) == 0u);
}
