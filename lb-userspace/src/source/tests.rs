//! Manifests, read once.

use std::path::Path;

use super::*;
use crate::plan::Object;

fn service(name: &str, port: impl std::fmt::Display) -> String {
    let address = name.as_bytes()[0];
    format!(
        "kind: Service\nmetadata: {{name: {name}}}\nspec: {{clusterIP: 10.96.0.{address}, ports: [{{port: {port}}}]}}\n---\n"
    )
}

fn parse(text: &str) -> Manifest {
    Manifest::parse(Path::new("f.yaml"), text.as_bytes()).unwrap()
}

#[test]
fn a_bad_object_is_named_with_its_field_and_value_and_the_rest_is_read() {
    let spec = |spec: &str| format!("kind: Service\nmetadata: {{name: x}}\nspec: {spec}");
    for (text, want) in [
        (
            service("x", 70000),
            "Service default/x is skipped: spec.ports[0].port: \"70000\" is not a port number from 1 to 65535",
        ),
        (service("x", "080"), "spec.ports[0].port: \"080\" is not a port number"),
        (spec("{clusterIP: 10.96.0}"), "spec.clusterIP: \"10.96.0\" is not a unicast IP address"),
        (spec("{clusterIP: 10.96.0.1, clusterIPs: [10.96.0.2]}"), "make them agree"),
        (spec("{externalTrafficPolicy: local}"), "spec.externalTrafficPolicy: \"local\" is not Cluster or Local"),
        (spec("{ports: [{port: 1}, {port: 2}]}"), "spec.ports[1].name: \"\" is taken"),
        (spec("{ports: 80}"), "spec.ports: invalid type: integer `80`, expected a sequence"),
        ("kind: EndpointSlice\nmetadata: {name: x}".into(), "missing field `addressType`"),
        ("kind: Service\nmetadata: {name: \"a\\nb\"}".into(), "metadata.name: \"a\\nb\" is not a name"),
        ("kind: service\nmetadata: {name: x}".into(), "must be written Service"),
        ("kind: EndpointSlices".into(), "did you mean EndpointSlice?"),
        ("kind: Ｓｅｒｖｉｃｅ".into(), "only ASCII letters and digits"),
        ("kind: Service\nmetadata: {name: x, namespace: Shop}".into(), "metadata.namespace: \"Shop\" is not a name"),
        ("kind: Endpoints".into(), "write it as an EndpointSlice"),
        ("just words".into(), "it has no kind"),
    ] {
        let manifest = parse(&format!("{}{text}", service("good", 80)));
        let [error] = &manifest.errors[..] else { panic!("no single error for {text}") };
        assert!(error.starts_with("f.yaml: line 5: ") && error.contains(want), "{error}");
        assert_eq!(manifest.objects.len(), 1);
    }
}

#[test]
fn other_kinds_pass_in_silence_and_misspelt_fields_do_not() {
    let other = parse("kind: Deployment\n---\nkind: Service\napiVersion: serving.knative.dev/v1\nmetadata: {name: x}");
    assert!(other.objects.is_empty() && other.errors.is_empty() && other.warnings.is_empty());

    let misspelt = parse("kind: Service\nmetadata: {name: x}\nspec: {clusterIp: 10.96.0.1}");
    let warning =
        "f.yaml: line 1: Service default/x: the unknown field spec.clusterIp is ignored; did you mean clusterIP?";
    assert_eq!(misspelt.warnings, [warning]);
}

#[test]
fn unquoted_values_mean_what_their_author_meant() {
    let manifest = parse(
        "kind: Node\nmetadata: {name: 7, labels: {rack: 010, row: 1.10, gpu: off, spare: true, blank: }}\n---\n\
         kind: EndpointSlice\naddressType: IPv4\nports: [{port: '80'}]\n\
         metadata: {name: s, labels: {kubernetes.io/service-name: x}, annotations: {fairlead.dev/weight: 3}}\n\
         endpoints: [{addresses: [10.0.0.1], conditions: {ready: off, terminating: Yes}}]",
    );
    let [(_, Object::Node(node)), (_, Object::EndpointSlice(slice))] = &manifest.objects[..] else { panic!() };
    let labels = ["rack", "row", "gpu", "spare", "blank"].map(|key| node.label(key).unwrap());
    assert_eq!(labels, ["010", "1.10", "off", "true", ""]);
    let endpoint = &slice.endpoints[0];
    assert_eq!((slice.weight, slice.ports[0].port, endpoint.ready, endpoint.terminating), (3, 80, false, true));
}
