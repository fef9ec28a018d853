{{ include "fairlead.account" (dict "name" "fairlead" "component" "agent" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairlead
  labels: {{- include "fairlead.labels" "agent" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [fairlead.dev]
    resources: [addresspools]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, referencegrants, tcproutes, udproutes]
    verbs: [list, watch]
  # To learn when a custom resource is installed, without asking for it again and again.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - gatewayclasses.gateway.networking.k8s.io
      - gateways.gateway.networking.k8s.io
      - referencegrants.gateway.networking.k8s.io
      - tcproutes.gateway.networking.k8s.io
      - udproutes.gateway.networking.k8s.io
    verbs: [list, watch]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fairlead
  namespace: {{ .Release.Namespace }}
  labels: {{- include "fairlead.labels" "agent" | nindent 4 }}
rules:
  # The key that authenticates the messages between the nodes of L2 pools.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [fairlead-membership]
    verbs: [list, watch]
