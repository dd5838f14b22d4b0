{% extends "ops/sweep.wgsl" %}

{% block term %}
        let at = position * params.stride - params.before + tap * params.dilation;
        if at < 0 || at >= params.size {
            continue;
        }
        let term = load_x((row * params.size + at) * params.inner + column);
{% endblock %}
