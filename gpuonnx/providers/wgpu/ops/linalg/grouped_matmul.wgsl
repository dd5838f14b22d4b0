{% extends "matmul.wgsl" %}

{% block right_start %}
    return column * params.b_stride_1 + load_group(batch) * params.group_size;
{% endblock %}
