{% extends "ops/matmul.wgsl" %}

{% block b_matrix %}
    let b_matrix = load_group(batch) * params.group_size;
{% endblock %}
