{% extends "tap_sweep.wgsl" %}

{% block term %}
        let at = position * params.stride - params.before + tap * params.dilation;
        if at < 0 || at >= params.size {
            continue;
        }
        let x = load_x((row * params.size + at) * params.inner + column);
{% for name in given %}
        let {{ name }} = load_{{ name }}((row * params.positions + position) * params.inner + column);
{% endfor %}
        let term = {{ formula }};
{% endblock %}
