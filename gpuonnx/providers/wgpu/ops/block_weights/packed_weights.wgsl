{# A line is one column of one matrix. `zeros` is "", "packed" or "floats". #}
fn zero_point(line: i32, block: i32) -> f32 {
{% if zeros == "packed" %}
    // A run of bytes holds the zero points of params.zero_lines lines.
    let place = line % params.zero_lines * params.blocks + block;
    let byte = load_zeros(line / params.zero_lines * params.zero_bytes + place / {{ 8 // bits }});
    return f32((byte >> u32(place % {{ 8 // bits }} * {{ bits }})) & {{ 2 ** bits - 1 }}u);
{% elif zeros %}
    return load_zeros(line * params.blocks + block);
{% else %}
    return {{ 2 ** (bits - 1) }}.0;
{% endif %}
}
