{% include template %}


@compute @workgroup_size({{ workgroup_size }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let i = id.y * u32(params.threads_per_row) + id.x;
    if i < u32(params.threads) {
        run(i32(i));
    }
}

alias int64 = vec2u;  // low word, high word
alias uint64 = vec2u;
{% for name, element, writable in bindings %}
{% set packed = element.bits < 32 %}
{% set stored = ("atomic<u32>" if writable else "u32") if packed else element.type %}

@group(0) @binding({{ loop.index0 }}) var<storage, {{ "read_write" if writable else "read" }}> {{ name }}_data: array<{{ stored }}>;
{% if not packed %}
fn load_{{ name }}(at: i32) -> {{ element.type }} { return {{ name }}_data[at]; }
{% if writable %}
fn store_{{ name }}(at: i32, value: {{ element.type }}) { {{ name }}_data[at] = value; }
{% endif %}
{% else %}
{% set word = "%s_data[u32(at) / %du]" % (name, 32 // element.bits) %}
{% set shift = "u32(at) %% %du * %du" % (32 // element.bits, element.bits) %}
{% set mask = "%#xu" % (2 ** element.bits - 1) %}
fn load_{{ name }}(at: i32) -> {{ element.type }} {
    let bits = ({{ "atomicLoad(&%s)" % word if writable else word }} >> ({{ shift }})) & {{ mask }};
    return {{ element.decode }};
}
{% if writable %}
// Neighbouring elements share a word, and other threads write those.
fn store_{{ name }}(at: i32, value: {{ element.type }}) {
    let shift = {{ shift }};
    atomicAnd(&{{ word }}, ~({{ mask }} << shift));
    atomicOr(&{{ word }}, ({{ element.encode }} & {{ mask }}) << shift);
}
{% endif %}
{% endif %}
{% endfor %}
