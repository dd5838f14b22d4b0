{% include template %}


@compute @workgroup_size({{ workgroup_size }})
{% if lanes %}
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
{% else %}
fn main(@builtin(global_invocation_id) id: vec3u) {
{% endif %}
    let i = id.y * u32(params.threads_per_row) + id.x;
    if i < u32(params.threads) {
        run(i32(i){{ ", i32(lane)" if lanes }});
    }
}

alias int64 = vec2u;  // low word, high word
alias uint64 = vec2u;
{% set slot = namespace(next=0) %}
{% for name, element, writable, pieces, piece_length in bindings %}
{% set packed = element.bits < 32 %}
{% set stored = ("atomic<u32>" if writable else "u32") if packed else element.type %}

{% for piece in range(pieces) %}
{% set suffix = "_piece%d" % piece if pieces > 1 else "" %}
{% set data = name ~ "_data" ~ suffix %}
@group(0) @binding({{ slot.next }}) var<storage, {{ "read_write" if writable else "read" }}> {{ data }}: array<{{ stored }}>;
{% set slot.next = slot.next + 1 %}
{% if not packed %}
fn load_{{ name }}{{ suffix }}(at: i32) -> {{ element.type }} { return {{ data }}[at]; }
{% if writable %}
fn store_{{ name }}{{ suffix }}(at: i32, value: {{ element.type }}) { {{ data }}[at] = value; }
{% endif %}
{% else %}
{% set word = "%s[u32(at) / %du]" % (data, 32 // element.bits) %}
{% set shift = "u32(at) %% %du * %du" % (32 // element.bits, element.bits) %}
{% set mask = "%#xu" % (2 ** element.bits - 1) %}
fn load_{{ name }}{{ suffix }}(at: i32) -> {{ element.type }} {
    let bits = ({{ "atomicLoad(&%s)" % word if writable else word }} >> ({{ shift }})) & {{ mask }};
    return {{ element.decode }};
}
{% if writable %}
// Neighbouring elements share a word, and other threads write those.
fn store_{{ name }}{{ suffix }}(at: i32, value: {{ element.type }}) {
    let shift = {{ shift }};
    atomicAnd(&{{ word }}, ~({{ mask }} << shift));
    atomicOr(&{{ word }}, ({{ element.encode }} & {{ mask }}) << shift);
}
{% endif %}
{% endif %}
{% endfor %}
{% if pieces > 1 %}
// The tensor is beyond the binding limit, and is bound in pieces.
fn load_{{ name }}(at: i32) -> {{ element.type }} {
{% for piece in range(pieces - 1, 0, -1) %}
    if at >= {{ piece * piece_length }} { return load_{{ name }}_piece{{ piece }}(at - {{ piece * piece_length }}); }
{% endfor %}
    return load_{{ name }}_piece0(at);
}
{% if writable %}
fn store_{{ name }}(at: i32, value: {{ element.type }}) {
{% for piece in range(pieces - 1, 0, -1) %}
    if at >= {{ piece * piece_length }} { store_{{ name }}_piece{{ piece }}(at - {{ piece * piece_length }}, value); return; }
{% endfor %}
    store_{{ name }}_piece0(at, value);
}
{% endif %}
{% endif %}
{% endfor %}
