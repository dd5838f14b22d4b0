{% extends "tap_sweep.wgsl" %}

{# Rows are regions, positions are channels, columns are bins, and taps are a bin's samples. #}
{% block locate %}
    let corner = vec2(load_rois(row * 4 + 1), load_rois(row * 4)) * params.scale - params.shift;
    var extent = vec2(load_rois(row * 4 + 3), load_rois(row * 4 + 2)) * params.scale - params.shift - corner;
    if params.shift == 0.0 {
        extent = max(extent, vec2(1.0));
    }
    let bins = vec2f(vec2(params.bins_0, params.bins_1));
    // Division is approximate, so a product decides which way the quotient rounds.
    let near = round(extent / bins);
    let adaptive = vec2i(near) + vec2i(near * bins < extent);
    let samples = max(select(adaptive, vec2(params.ratio), params.ratio > 0), vec2(0));
    let count = samples.x * samples.y;
    let bin = vec2f(vec2(column / params.bins_1, column % params.bins_1));
    let size = vec2(params.size_0, params.size_1);
    let plane = i32_from_{{ I }}(load_images(row)) * params.positions + position;
{% endblock %}

{% block term %}
        if tap >= max(count, 1) {
            break;
        }
        let sample = vec2f(vec2(tap / samples.y, tap % samples.y));
        // In these units the edges of the image, where the value jumps to 0, are tested without a division.
        let parts = bins * vec2f(samples);
        let scaled = corner * parts + (bin * vec2f(samples) + sample + 0.5) * extent;
        var term = 0.0;
        if count > 0 && all(scaled >= -parts) && all(scaled <= vec2f(size) * parts) {
            let at = clamp(scaled / parts, vec2(0.0), vec2f(size - 1));
            let low = vec2i(at);
            let high = min(low + 1, size - 1);
            let f = at - floor(at);
            let rows = (plane * size.x + vec2(low.x, high.x)) * size.y;
            let values = vec4(load_x(rows.x + low.y), load_x(rows.x + high.y), load_x(rows.y + low.y), load_x(rows.y + high.y));
            let v = values * vec4(1.0 - f.x, 1.0 - f.x, f.x, f.x) * vec4(1.0 - f.y, f.y, 1.0 - f.y, f.y);
            term = {{ combine }}({{ combine }}(v.x, v.y), {{ combine }}(v.z, v.w)){{ " / f32(count)" if averages }};
        }
{% endblock %}
