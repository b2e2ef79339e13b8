"""What the emulator would accept, and Apple's compiler or GPU might not."""

import re

from . import compiler

MOST_BUFFERS = 31
BANNED = {
    r"\blong\s+long\b|\bdouble\b|\bbfloat\d?\b": "a type that Metal 3.0 lacks",
    r"\bgoto\b": "goto",
    r"\[[&=]?\]\s*[({]": "a lambda",
    r"\b(struct|class) \w+\s*:": "a derived class",
    r"\b__\w+": "a compiler builtin",
    r"\.(s[0-9a-f]+|lo|hi|even|odd)\b": "an OpenCL swizzle",
    r"\([a-z]+[234]\)\s*\(": "an OpenCL vector literal",
    r"\b(vertex|fragment|visible|stitchable|object_data|ray_data)\b": "a Metal keyword",
    r"(?<!precise::)\b(tanh|sin|cos|pow)\(": "a function that needs precise::",
    r"(?<![\w.])\d+\.\d*(e-?\d+)?(?![\w.])": "a float literal without f",
    r"\bhalf\d? (\w+) = [^;]*;[^}]*\b\1 \+=": "a half accumulator",
    r"mem_flags::(?!mem_threadgroup\b)": "a barrier that does not name threadgroup memory",
    r"#define (HALF_|FLT_|M_|MAXFLOAT|MAXHALF|INFINITY|NAN\b|HUGE_)": "a macro that Metal defines",
    r"\bstatic\b": "a static variable",
    r"as_type<\w+>\(\w+(\[\w+\]|\.[xyzw])\)": "as_type of a vector's element, which is no value",
}
# Some of the namespace metal, with which a name of ours at file scope would be ambiguous.
METAL_NAMES = """abs access address align all any array atomic bias ceil clamp coord copysign cross
degrees depth2d determinant distance divide dot exp fabs fast filter floor fma fract frexp
length level log matrix max median3 mesh min mix modf normalize pack popcount pow powr precise
radians reflect refract rint rotate round rsqrt sampler saturate select sign signbit smoothstep
sqrt step tensor texture2d transpose trunc uniform vec"""


def faults(text):
    code = re.sub(r'".*"', '""', compiler.without_comments(text))
    found = [what for pattern, what in BANNED.items() if re.search(pattern, code)]
    known = "|".join([r"buffer\(\d+\)", *compiler.POSITIONS])
    found += [
        f"the attribute {name}" for name in re.findall(rf"\[\[(?!(?:{known})\]\])(\w+)", code)
    ]
    for name in re.findall(
        r"^(?:inline|kernel|constant|struct) [^(\[{=]*?(\w+) ?[(\[{=]", code, re.M
    ):
        found += [f"the name {name}"] if name in METAL_NAMES.split() else []
    for name, body in re.findall(r"^inline [^(]*?(\w+)(\(.*?)^\}", code, re.M | re.S):
        found += [f"recursion in {name}"] if re.search(rf"\b{name}\(", body) else []
    for name, parameters in compiler.signatures(code).items():
        found += [f"{fault} in {name}" for fault in _signature_faults(parameters)]
    return found


def unqualified_pointers(text):
    """Metal has no generic address space. The emulator's stand-in declares no such pointer."""
    declared = (
        r"(?:VarDecl|FieldDecl) [^']*:\d+ (?:used |referenced )?(?!used )(\w+) '[^']*__generic"
    )
    tree = compiler.syntax_tree(text)
    return re.findall(declared, tree) + re.findall(
        r"CStyleCastExpr [^']*'([^']*__generic[^']*)", tree
    )


def _signature_faults(parameters):
    indices = [each.index for each in parameters if each.index is not None]
    if indices != list(range(len(indices))) or len(indices) > MOST_BUFFERS:
        yield "buffer indices that repeat, skip or exceed 30"
    for each in parameters:
        wanted = "uint3" if "position" in each.attribute else "uint"
        if each.index is None and each.type != wanted:
            yield f"a position that is not {wanted}"
