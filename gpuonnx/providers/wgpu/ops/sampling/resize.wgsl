{% extends "tap_sweep.wgsl" %}

{% block term %}
        let weight = load_weights(position * params.taps + tap);
        if weight == 0.0 {
            continue;  // times an infinite neighbour, it would give NaN
        }
        let at = load_sources(position * params.taps + tap);
        let term = weight * load_x((row * params.size + at) * params.inner + column);
{% endblock %}
