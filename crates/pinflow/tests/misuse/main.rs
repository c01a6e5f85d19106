//! The races of hand-written stream code do not compile.

#[test]
fn races_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/cases/*.rs");
}
