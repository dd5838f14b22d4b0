{% extends "tap_sweep.wgsl" %}

{# [planes, window_taps, middle, count, inner] to [planes, middle, positions, inner] #}
{% block locate %}
    let nearest_tap = load_nearest_taps(position);
{% endblock %}

{% block term %}
        let window_tap = nearest_tap + tap * params.tap_step;
        let origin = position + params.before - window_tap * params.dilation;
        let window = origin / params.stride;
        if window_tap >= params.window_taps || origin < 0 || window >= params.count {
            continue;
        }
        let source_row = (row / params.middle * params.window_taps + window_tap) * params.middle + row % params.middle;
        let term = load_x((source_row * params.count + window) * params.inner + column);
{% endblock %}
