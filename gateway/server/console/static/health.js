// One word for the health of a replica, and of an agent.

export const replicaHealth = ({ healthy }) => (healthy ? "healthy" : "down");

export function agentHealth({ healthy, replicas }) {
  if (!healthy) return "down";
  return replicas.every((replica) => replicaHealth(replica) === "healthy") ? "healthy" : "degraded";
}
