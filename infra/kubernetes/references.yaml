# Where a FlinkDeployment names an image and a ConfigMap, for kustomize to fill in.
images:
  - {kind: FlinkDeployment, path: spec/image}
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: FlinkDeployment, path: spec/podTemplate/spec/volumes/configMap/name}
