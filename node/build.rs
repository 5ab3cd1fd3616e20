//! Generates the messages of Envoy's rate limit service, with no need for `protoc`.

use std::error::Error;
use std::path::PathBuf;

use protox::prost::Message;
use protox::prost_reflect::prost_types::DescriptorProto;
use protox::prost_reflect::prost_types::field_descriptor_proto::Type;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = protox::compile(["envoy/service/ratelimit/v3/rls.proto"], ["proto"])?;
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("reflection.bin"), files.encode_to_vec())?;
    files.file.iter_mut().flat_map(|file| &mut file.message_type).for_each(read_strings_as_bytes);
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .bytes(".")
        .include_file("messages.rs")
        .compile_fds(files)?;
    Ok(())
}

/// Envoy copies a client's header into a string field whatever its bytes, and lets the request through
/// if we fail to decode it. The two types are the same on the wire, and bytes need no copy.
fn read_strings_as_bytes(message: &mut DescriptorProto) {
    for field in message.field.iter_mut().filter(|field| field.r#type() == Type::String) {
        field.set_type(Type::Bytes);
    }
    message.nested_type.iter_mut().for_each(read_strings_as_bytes);
}
