"""`scripts/traffic` counts a compiled program. This one is written by hand, in the same syntax."""

import pytest

from scripts.counting.hlo import Program

HLO = """
%take (a: bf16[4,8,8], i: s32[]) -> bf16[1,8,8] {
  %a = bf16[4,8,8]{2,1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %part = bf16[1,8,8]{2,1,0} dynamic-slice(%a, %i, %i, %i), dynamic_slice_sizes={1,8,8}
}

%put (a: f32[4,8], b: f32[1,8], i: s32[]) -> f32[4,8] {
  %a = f32[4,8]{1,0} parameter(0)
  %b = f32[1,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %whole = f32[4,8]{1,0} dynamic-update-slice(%a, %b, %i, %i)
}

%multiply (a: bf16[1,8,8]) -> f32[1,8] {
  %a = bf16[1,8,8]{2,1,0} parameter(0)
  ROOT %product = f32[1,8]{1,0} dot(%a, %a), lhs_contracting_dims={2}
}

%layer (all: (bf16[4,8,8], f32[4,8], s32[])) -> (bf16[4,8,8], f32[4,8], s32[]) {
  %all = (bf16[4,8,8]{2,1,0}, f32[4,8]{1,0}, s32[]) parameter(0)
  %stack = bf16[4,8,8]{2,1,0} get-tuple-element(%all), index=0
  %kept = f32[4,8]{1,0} get-tuple-element(%all), index=1
  %n = s32[] get-tuple-element(%all), index=2
  %one = bf16[1,8,8]{2,1,0} fusion(%stack, %n), kind=kLoop, calls=%take
  %gemm = f32[1,8]{1,0} fusion(%one), kind=kCustom, calls=%multiply
  %new = f32[4,8]{1,0} fusion(%kept, %gemm, %n), kind=kLoop, calls=%put
  ROOT %out = (bf16[4,8,8]{2,1,0}, f32[4,8]{1,0}, s32[]) tuple(%stack, %new, %n)
}

%go_on (p: pred[]) -> pred[] {
  ROOT %p = pred[] parameter(0)
}

%step (x: f32[8,8]) -> f32[8,8] {
  %x = f32[8,8]{1,0} parameter(0)
  %layers = f32[4,8]{1,0} while(%x), condition=%go_on, body=%layer, backend_config=COUNT
  ROOT %head = (f32[8,8]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
}

ENTRY %main (x: f32[8,8]) -> f32[8,8] {
  %x = f32[8,8]{1,0} parameter(0)
  %outside = f32[8,8]{1,0} copy(%x)
  ROOT %steps = f32[8,8]{1,0} while(%outside), condition=%go_on, body=%step
}
"""


def test_every_pass_of_an_inner_loop_counts_with_the_parts_that_it_touches():
    traffic = Program(HLO.replace("COUNT", '{"known_trip_count":{"n":"4"}}')).step_traffic()
    take, multiply, put = 128 + 4 + 128, 128 + 32, 32 + 4 + 32
    assert traffic == (4 * 3 + 1, 4 * (take + multiply + put) + 2 * 256, {"bf16": 4, "f32": 1})


def test_an_asynchronous_fusion_counts_like_any_other():
    plain = HLO.replace("COUNT", '{"known_trip_count":{"n":"4"}}')
    asynchronous = plain.replace(
        "%one = bf16[1,8,8]{2,1,0} fusion(",
        "%one = bf16[1,8,8]{2,1,0} fusion-done(%start)\n"
        "  %start = ((bf16[4,8,8]{2,1,0}, s32[]), bf16[1,8,8]{2,1,0}, u32[]) fusion-start(",
    )
    assert asynchronous != plain
    assert Program(asynchronous).step_traffic() == Program(plain).step_traffic()


def test_a_loop_of_unknown_length_is_not_guessed_at():
    with pytest.raises(ValueError, match="how often layers goes round"):
        Program(HLO.replace("COUNT", "{}")).step_traffic()
