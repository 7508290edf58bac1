{{/* The rules of the two ClusterRoles. docs/kubernetes.md explains them. */}}
{{- define "gpuward.collectorRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end -}}

{{- define "gpuward.botRules" -}}
- {apiGroups: [""], resources: [pods, nodes, events], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list, watch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [list, watch]}
- {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [ray.io], resources: [rayjobs, rayclusters], verbs: [list, watch]}
{{- if .Values.rbac.allowChanges }}
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}  # only to cancel a pod with no controller
- {apiGroups: [batch], resources: [jobs], verbs: [patch]}
- {apiGroups: [apps], resources: [deployments/scale, replicasets/scale, statefulsets/scale], verbs: [patch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [patch]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [patch]}
- {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [patch]}
- {apiGroups: [bus.volcano.sh], resources: [commands], verbs: [create]}
- {apiGroups: [ray.io], resources: [rayjobs, rayclusters], verbs: [patch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, patch]}
{{- end }}
{{- with .Values.rbac.extraBotRules }}
{{ toYaml . }}
{{- end }}
{{- end -}}
