-- A claim looks on one host after another. Given an index of shapes alone, the planner could read
-- the whole pool for each host, whenever its statistics were from a time when the pool was small.
DROP INDEX pooled_vms_shape_idx;
CREATE INDEX ON pooled_vms (shape, host, created_at) WHERE state = 'ready';
