BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('f4a9b2c7d1e6');
CREATE TABLE "assessments" (
	assessment_id VARCHAR(50) NOT NULL, 
	trace_id VARCHAR(50) NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	assessment_type VARCHAR(20) NOT NULL, 
	value TEXT NOT NULL, 
	error TEXT, 
	created_timestamp BIGINT NOT NULL, 
	last_updated_timestamp BIGINT NOT NULL, 
	source_type VARCHAR(50) NOT NULL, 
	source_id VARCHAR(250), 
	run_id VARCHAR(32), 
	span_id VARCHAR(50), 
	rationale TEXT, 
	overrides VARCHAR(50), 
	valid BOOLEAN NOT NULL, 
	assessment_metadata TEXT, 
	experiment_id INTEGER, 
	trace_timestamp_ms BIGINT, 
	aggregate_value FLOAT, 
	is_numeric_value BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT assessments_pk PRIMARY KEY (assessment_id), 
	CONSTRAINT fk_assessments_trace_id FOREIGN KEY(trace_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE budget_policies (
	budget_policy_id VARCHAR(36) NOT NULL, 
	budget_unit VARCHAR(32) NOT NULL, 
	budget_amount FLOAT NOT NULL, 
	duration_unit VARCHAR(32) NOT NULL, 
	duration_value INTEGER NOT NULL, 
	target_scope VARCHAR(32) NOT NULL, 
	budget_action VARCHAR(32) NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, target_value VARCHAR(255), 
	CONSTRAINT budget_policies_pk PRIMARY KEY (budget_policy_id)
);
CREATE TABLE "datasets" (
	dataset_uuid VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(500) NOT NULL, 
	digest VARCHAR(36) NOT NULL, 
	dataset_source_type VARCHAR(36) NOT NULL, 
	dataset_source TEXT NOT NULL, 
	dataset_schema TEXT, 
	dataset_profile TEXT, 
	CONSTRAINT dataset_pk PRIMARY KEY (experiment_id, name, digest), 
	CONSTRAINT fk_datasets_experiment_id_experiments FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE endpoint_bindings (
	endpoint_id VARCHAR(36) NOT NULL, 
	resource_type VARCHAR(50) NOT NULL, 
	resource_id VARCHAR(255) NOT NULL, 
	created_at BIGINT NOT NULL, 
	created_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), display_name VARCHAR(255), 
	CONSTRAINT endpoint_bindings_pk PRIMARY KEY (endpoint_id, resource_type, resource_id), 
	CONSTRAINT fk_endpoint_bindings_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE
);
CREATE TABLE endpoint_model_mappings (
	mapping_id VARCHAR(36) NOT NULL, 
	endpoint_id VARCHAR(36) NOT NULL, 
	model_definition_id VARCHAR(36) NOT NULL, 
	weight FLOAT NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, linkage_type VARCHAR(64) DEFAULT 'PRIMARY' NOT NULL, fallback_order INTEGER, 
	CONSTRAINT endpoint_model_mappings_pk PRIMARY KEY (mapping_id), 
	CONSTRAINT fk_endpoint_model_mappings_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE, 
	CONSTRAINT fk_endpoint_model_mappings_model_definition_id FOREIGN KEY(model_definition_id) REFERENCES model_definitions (model_definition_id)
);
CREATE TABLE endpoint_tags (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	endpoint_id VARCHAR(36) NOT NULL, 
	CONSTRAINT endpoint_tag_pk PRIMARY KEY ("key", endpoint_id), 
	CONSTRAINT fk_endpoint_tags_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE
);
CREATE TABLE "endpoints" (
	endpoint_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255), 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	routing_strategy VARCHAR(64), 
	fallback_config_json TEXT, 
	experiment_id INTEGER, 
	usage_tracking BOOLEAN DEFAULT '0' NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT endpoints_pk PRIMARY KEY (endpoint_id), 
	CONSTRAINT fk_endpoints_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE SET NULL, 
	CONSTRAINT uq_endpoints_workspace_name UNIQUE (workspace, name)
);
CREATE TABLE entity_associations (
	association_id VARCHAR(36) NOT NULL, 
	source_type VARCHAR(36) NOT NULL, 
	source_id VARCHAR(36) NOT NULL, 
	destination_type VARCHAR(36) NOT NULL, 
	destination_id VARCHAR(36) NOT NULL, 
	created_time BIGINT, 
	CONSTRAINT entity_associations_pk PRIMARY KEY (source_type, source_id, destination_type, destination_id)
);
CREATE TABLE "evaluation_dataset_records" (
	dataset_record_id VARCHAR(36) NOT NULL, 
	dataset_id VARCHAR(36) NOT NULL, 
	inputs JSON NOT NULL, 
	expectations JSON, 
	tags JSON, 
	source JSON, 
	source_id VARCHAR(36), 
	source_type VARCHAR(255), 
	created_time BIGINT, 
	last_update_time BIGINT, 
	created_by VARCHAR(255), 
	last_updated_by VARCHAR(255), 
	input_hash VARCHAR(64) NOT NULL, outputs JSON, 
	CONSTRAINT evaluation_dataset_records_pk PRIMARY KEY (dataset_record_id), 
	CONSTRAINT fk_evaluation_dataset_records_dataset_id FOREIGN KEY(dataset_id) REFERENCES evaluation_datasets (dataset_id) ON DELETE CASCADE, 
	CONSTRAINT unique_dataset_input UNIQUE (dataset_id, input_hash)
);
CREATE TABLE evaluation_dataset_tags (
	dataset_id VARCHAR(36) NOT NULL, 
	"key" VARCHAR(255) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT evaluation_dataset_tags_pk PRIMARY KEY (dataset_id, "key"), 
	CONSTRAINT fk_evaluation_dataset_tags_dataset_id FOREIGN KEY(dataset_id) REFERENCES evaluation_datasets (dataset_id) ON DELETE CASCADE
);
CREATE TABLE "evaluation_datasets" (
	dataset_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	schema TEXT, 
	profile TEXT, 
	digest VARCHAR(64), 
	created_time BIGINT, 
	last_update_time BIGINT, 
	created_by VARCHAR(255), 
	last_updated_by VARCHAR(255), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT evaluation_datasets_pk PRIMARY KEY (dataset_id)
);
CREATE TABLE "experiment_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	experiment_id INTEGER NOT NULL, 
	CONSTRAINT experiment_tag_pk PRIMARY KEY ("key", experiment_id), 
	FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id)
);
INSERT INTO "experiment_tags" VALUES('mlflow.experimentKind','custom_model_development',1);
INSERT INTO "experiment_tags" VALUES('mlflow.sharedViewState.trainperf','{"selectedColumns": ["metrics.`speed/samples_per_s`", "metrics.`memory/peak_mb`", "metrics.`val/accuracy`", "tags.`status`", "tags.`reason`"], "columnWidths": {"metrics.`speed/samples_per_s`": 175, "metrics.`memory/peak_mb`": 175, "metrics.`val/accuracy`": 175}, "runsHiddenMode": "SHOW_ALL", "orderByKey": "metrics.`speed/samples_per_s`", "orderByAsc": false, "isAccordionReordered": true, "compareRunSections": [{"uuid": "trainperf", "name": "Comparison", "display": true, "isReordered": true, "columns": 1}], "compareRunCharts": [{"uuid": "tradeoff", "type": "SCATTER", "metricSectionId": "trainperf", "isGenerated": false, "xaxis": {"key": "speed/samples_per_s", "type": "METRIC"}, "yaxis": {"key": "val/accuracy", "type": "METRIC"}, "runsCountToCompare": 100}, {"uuid": "speed", "type": "BAR", "metricSectionId": "trainperf", "isGenerated": false, "metricKey": "speed/samples_per_s"}, {"uuid": "memory", "type": "BAR", "metricSectionId": "trainperf", "isGenerated": false, "metricKey": "memory/peak_mb"}]}',1);
CREATE TABLE "experiments" (
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	artifact_location VARCHAR(256), 
	lifecycle_stage VARCHAR(32), 
	creation_time BIGINT, 
	last_update_time BIGINT, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT experiment_pk PRIMARY KEY (experiment_id), 
	CONSTRAINT experiments_lifecycle_stage CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT uq_experiments_workspace_name UNIQUE (workspace, name)
);
INSERT INTO "experiments" VALUES(0,'Default','/project/mlruns/0','active',1798218106505,1798218106505,'default');
INSERT INTO "experiments" VALUES(1,'trainperf','file:///project/mlartifacts','active',1798218106585,1798218106585,'default');
CREATE TABLE guardrail_configs (
	endpoint_id VARCHAR(36) NOT NULL, 
	guardrail_id VARCHAR(36) NOT NULL, 
	execution_order INTEGER, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT guardrail_configs_pk PRIMARY KEY (endpoint_id, guardrail_id), 
	CONSTRAINT fk_guardrail_configs_endpoint_id FOREIGN KEY(endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE CASCADE, 
	CONSTRAINT fk_guardrail_configs_guardrail_id FOREIGN KEY(guardrail_id) REFERENCES guardrails (guardrail_id) ON DELETE CASCADE
);
CREATE TABLE guardrails (
	guardrail_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	scorer_version INTEGER NOT NULL, 
	stage VARCHAR(32) NOT NULL, 
	action VARCHAR(32) NOT NULL, 
	action_endpoint_id VARCHAR(36), 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT guardrails_pk PRIMARY KEY (guardrail_id), 
	CONSTRAINT fk_guardrails_scorer_version FOREIGN KEY(scorer_id, scorer_version) REFERENCES scorer_versions (scorer_id, scorer_version), 
	CONSTRAINT fk_guardrails_action_endpoint_id FOREIGN KEY(action_endpoint_id) REFERENCES endpoints (endpoint_id) ON DELETE SET NULL
);
CREATE TABLE input_tags (
	input_uuid VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	value VARCHAR(500) NOT NULL, 
	CONSTRAINT input_tags_pk PRIMARY KEY (input_uuid, name)
);
CREATE TABLE inputs (
	input_uuid VARCHAR(36) NOT NULL, 
	source_type VARCHAR(36) NOT NULL, 
	source_id VARCHAR(36) NOT NULL, 
	destination_type VARCHAR(36) NOT NULL, 
	destination_id VARCHAR(36) NOT NULL, step BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT inputs_pk PRIMARY KEY (source_type, source_id, destination_type, destination_id)
);
CREATE TABLE issue_categories (
	issue_id VARCHAR(36) NOT NULL, 
	category_hash VARCHAR(64) NOT NULL, 
	category TEXT NOT NULL, 
	CONSTRAINT issue_categories_pk PRIMARY KEY (issue_id, category_hash), 
	CONSTRAINT fk_issue_categories_issue_id FOREIGN KEY(issue_id) REFERENCES issues (issue_id) ON DELETE CASCADE
);
CREATE TABLE issues (
	issue_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	description TEXT NOT NULL, 
	status VARCHAR(50) NOT NULL, 
	severity VARCHAR(50), 
	root_causes TEXT, 
	source_run_id VARCHAR(32), 
	categories TEXT, 
	created_timestamp BIGINT NOT NULL, 
	last_updated_timestamp BIGINT NOT NULL, 
	created_by VARCHAR(255), last_seen_timestamp BIGINT, last_updated_by VARCHAR(255), metadata TEXT, 
	CONSTRAINT issues_pk PRIMARY KEY (issue_id), 
	CONSTRAINT fk_issues_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT fk_issues_source_run_id FOREIGN KEY(source_run_id) REFERENCES runs (run_uuid) ON DELETE SET NULL
);
CREATE TABLE job_locks (
	lock_key VARCHAR(255) NOT NULL, 
	job_id VARCHAR(36) NOT NULL, 
	acquired_at BIGINT NOT NULL, 
	CONSTRAINT job_locks_pk PRIMARY KEY (lock_key), 
	CONSTRAINT fk_job_locks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE "jobs" (
	id VARCHAR(36) NOT NULL, 
	creation_time BIGINT NOT NULL, 
	job_name VARCHAR(500) NOT NULL, 
	params TEXT NOT NULL, 
	timeout FLOAT, 
	status INTEGER NOT NULL, 
	result TEXT, 
	retry_count INTEGER NOT NULL, 
	last_update_time BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, status_details JSON, creator VARCHAR(255), executor_backend VARCHAR(255), lease_expires_at BIGINT, status_message TEXT, progress JSON, progress_updated_at BIGINT, token_hash VARCHAR(64), scoped_permissions JSON, next_attempt_at BIGINT, 
	CONSTRAINT jobs_pk PRIMARY KEY (id)
);
CREATE TABLE label_schemas (
	schema_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	type VARCHAR(16) NOT NULL, 
	instruction TEXT, 
	enable_comment BOOLEAN DEFAULT '0' NOT NULL, 
	input_type VARCHAR(32) NOT NULL, 
	input_config TEXT NOT NULL, 
	created_by VARCHAR(255), 
	created_time BIGINT NOT NULL, 
	last_update_time BIGINT NOT NULL, 
	is_default BOOLEAN DEFAULT 0 NOT NULL, 
	CONSTRAINT label_schemas_pk PRIMARY KEY (schema_id), 
	CONSTRAINT fk_label_schemas_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT uq_label_schemas_exp_name UNIQUE (experiment_id, name)
);
CREATE TABLE "latest_metrics" (
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT NOT NULL, 
	timestamp BIGINT, 
	step BIGINT NOT NULL, 
	is_nan BOOLEAN NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT latest_metric_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid), 
	CHECK (is_nan IN (0, 1))
);
INSERT INTO "latest_metrics" VALUES('speed/step_ms',21.254,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.042514,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',376.41,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('train/loss',0.4347584,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9375,1798218110514,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798218110514,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798218110515,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',685.02,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.13012,1798218110539,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9375,1798218110541,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798218110541,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.3214053,1798218110541,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798218110541,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('speed/mfu',2.9161e-06,1798218110541,96,0,'8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',29.887,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.040881,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',267.68,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('train/loss',0.3620911,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9583333,1798218112192,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798218112192,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798218112192,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',685.09,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0011292,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00032425,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.14372,1798218112216,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9583333,1798218112218,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798218112218,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.4127013,1798218112218,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',0.0,1798218112218,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('speed/mfu',2.0105e-06,1798218112218,96,0,'bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',48.699,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.03374,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',164.27,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('train/loss',0.4347584,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9375,1798218113966,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798218113966,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798218113966,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',686.07,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0010452,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00018311,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.19247,1798218113989,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9375,1798218113991,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798218113991,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.6307633,1798218113991,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',5.519169e-08,1798218113991,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('speed/mfu',1.2924e-06,1798218113991,96,0,'a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "latest_metrics" VALUES('speed/step_ms',49.692,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('speed/data_wait',0.034606,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('speed/samples_per_s',160.99,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('train/loss',0.3620911,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('val_acc',0.9583333,1798218115672,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('epoch',1.0,1798218115672,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('val/samples',48.0,1798218115672,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('memory/host_mb',685.77,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('memory/weights_mb',0.00019073,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('memory/gradients_mb',0.00019073,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('memory/optimizer_mb',0.00019073,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('memory/peak_mb',0.0010452,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('memory/activations_mb',0.00018311,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('speed/warmup_s',0.18577,1798218115700,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('val/accuracy',0.9583333,1798218115702,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('train/samples',96.0,1798218115702,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('train/seconds',0.6329956,1798218115702,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('check/gradient_error',5.493179e-08,1798218115702,96,0,'a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "latest_metrics" VALUES('speed/mfu',1.4971e-06,1798218115702,96,0,'a52c9f5b2545492f92c937bb3620f85a');
CREATE TABLE logged_model_metrics (
	model_id VARCHAR(36) NOT NULL, 
	metric_name VARCHAR(500) NOT NULL, 
	metric_timestamp_ms BIGINT NOT NULL, 
	metric_step BIGINT NOT NULL, 
	metric_value FLOAT, 
	experiment_id INTEGER NOT NULL, 
	run_id VARCHAR(32) NOT NULL, 
	dataset_uuid VARCHAR(36), 
	dataset_name VARCHAR(500), 
	dataset_digest VARCHAR(36), 
	CONSTRAINT logged_model_metrics_pk PRIMARY KEY (model_id, metric_name, metric_timestamp_ms, metric_step, run_id), 
	CONSTRAINT fk_logged_model_metrics_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_metrics_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE, 
	CONSTRAINT fk_logged_model_metrics_run_id FOREIGN KEY(run_id) REFERENCES runs (run_uuid) ON DELETE CASCADE
);
CREATE TABLE logged_model_params (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	param_key VARCHAR(255) NOT NULL, 
	param_value TEXT NOT NULL, 
	CONSTRAINT logged_model_params_pk PRIMARY KEY (model_id, param_key), 
	CONSTRAINT fk_logged_model_params_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_params_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE
);
CREATE TABLE logged_model_tags (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	tag_key VARCHAR(255) NOT NULL, 
	tag_value TEXT NOT NULL, 
	CONSTRAINT logged_model_tags_pk PRIMARY KEY (model_id, tag_key), 
	CONSTRAINT fk_logged_model_tags_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_logged_model_tags_model_id FOREIGN KEY(model_id) REFERENCES logged_models (model_id) ON DELETE CASCADE
);
CREATE TABLE logged_models (
	model_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(500) NOT NULL, 
	artifact_location VARCHAR(1000) NOT NULL, 
	creation_timestamp_ms BIGINT NOT NULL, 
	last_updated_timestamp_ms BIGINT NOT NULL, 
	status INTEGER NOT NULL, 
	lifecycle_stage VARCHAR(32), 
	model_type VARCHAR(500), 
	source_run_id VARCHAR(32), 
	status_message VARCHAR(1000), 
	CONSTRAINT logged_models_pk PRIMARY KEY (model_id), 
	CONSTRAINT logged_models_lifecycle_stage_check CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT fk_logged_models_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE mcp_access_endpoints (
	id VARCHAR(36) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	server_name VARCHAR(256) NOT NULL, 
	server_version VARCHAR(128), 
	server_alias VARCHAR(256), 
	url VARCHAR(2048) NOT NULL, 
	transport_type VARCHAR(32) DEFAULT 'streamable-http' NOT NULL, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_access_endpoints_pk PRIMARY KEY (id), 
	CONSTRAINT mcp_access_endpoints_server_fkey FOREIGN KEY(workspace, server_name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_aliases (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	alias VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	CONSTRAINT mcp_server_aliases_pk PRIMARY KEY (workspace, name, alias), 
	CONSTRAINT mcp_server_aliases_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT mcp_server_tags_pk PRIMARY KEY (workspace, name, "key"), 
	CONSTRAINT mcp_server_tags_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_version_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	CONSTRAINT mcp_server_version_tags_pk PRIMARY KEY (workspace, name, version, "key"), 
	CONSTRAINT mcp_server_version_tags_version_fkey FOREIGN KEY(workspace, name, version) REFERENCES mcp_server_versions (workspace, name, version) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_server_versions (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	version VARCHAR(128) NOT NULL, 
	version_major INTEGER NOT NULL, 
	version_minor INTEGER NOT NULL, 
	version_patch INTEGER NOT NULL, 
	version_prerelease_sort_key VARCHAR(512) NOT NULL, 
	server_json JSON NOT NULL, 
	status VARCHAR(20) DEFAULT 'draft' NOT NULL, 
	tools JSON, 
	source VARCHAR(512), 
	connect_options JSON, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_server_versions_pk PRIMARY KEY (workspace, name, version), 
	CONSTRAINT mcp_server_versions_server_fkey FOREIGN KEY(workspace, name) REFERENCES mcp_servers (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE mcp_servers (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	display_name VARCHAR(256), 
	description TEXT, 
	icons JSON, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT mcp_servers_pk PRIMARY KEY (workspace, name)
);
CREATE TABLE "metrics" (
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT NOT NULL, 
	timestamp BIGINT NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	step BIGINT DEFAULT '0' NOT NULL, 
	is_nan BOOLEAN DEFAULT '0' NOT NULL, 
	CONSTRAINT metric_pk PRIMARY KEY ("key", timestamp, step, run_uuid, value, is_nan), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid), 
	CHECK (is_nan IN (0, 1))
);
INSERT INTO "metrics" VALUES('speed/step_ms',23.506,1798218110120,'8597ac07e1e5415ba68bc0826c1a190b',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.036613,1798218110120,'8597ac07e1e5415ba68bc0826c1a190b',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',340.33,1798218110120,'8597ac07e1e5415ba68bc0826c1a190b',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.6779011,1798218110120,'8597ac07e1e5415ba68bc0826c1a190b',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798218110227,'8597ac07e1e5415ba68bc0826c1a190b',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798218110227,'8597ac07e1e5415ba68bc0826c1a190b',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218110227,'8597ac07e1e5415ba68bc0826c1a190b',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',20.414,1798218110420,'8597ac07e1e5415ba68bc0826c1a190b',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.043392,1798218110420,'8597ac07e1e5415ba68bc0826c1a190b',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',391.89,1798218110420,'8597ac07e1e5415ba68bc0826c1a190b',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.577625,1798218110420,'8597ac07e1e5415ba68bc0826c1a190b',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798218110514,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798218110514,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218110515,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',21.254,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.042514,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',376.41,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.4347584,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',685.02,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.13012,1798218110539,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9375,1798218110541,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798218110541,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.3214053,1798218110541,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798218110541,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',2.9161e-06,1798218110541,'8597ac07e1e5415ba68bc0826c1a190b',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',25.438,1798218111669,'bff3b8b6b1764783bce0c049a9087c5d',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',4.49079999999999965321e-02,1798218111669,'bff3b8b6b1764783bce0c049a9087c5d',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',314.49,1798218111669,'bff3b8b6b1764783bce0c049a9087c5d',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.736112,1798218111669,'bff3b8b6b1764783bce0c049a9087c5d',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.8125,1798218111805,'bff3b8b6b1764783bce0c049a9087c5d',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798218111805,'bff3b8b6b1764783bce0c049a9087c5d',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218111805,'bff3b8b6b1764783bce0c049a9087c5d',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',29.306,1798218112069,'bff3b8b6b1764783bce0c049a9087c5d',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.041341,1798218112069,'bff3b8b6b1764783bce0c049a9087c5d',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',272.99,1798218112069,'bff3b8b6b1764783bce0c049a9087c5d',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.5319836,1798218112069,'bff3b8b6b1764783bce0c049a9087c5d',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798218112192,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798218112192,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218112192,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',29.887,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.040881,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',267.68,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.3620911,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',685.09,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0011292,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00032425,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.14372,1798218112216,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9583333,1798218112218,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798218112218,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.4127013,1798218112218,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',0.0,1798218112218,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',2.0105e-06,1798218112218,'bff3b8b6b1764783bce0c049a9087c5d',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',46.898,1798218113396,'a3047de2f43149b8804cb5e325f5b508',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.034705,1798218113396,'a3047de2f43149b8804cb5e325f5b508',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',170.58,1798218113396,'a3047de2f43149b8804cb5e325f5b508',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.6779011,1798218113396,'a3047de2f43149b8804cb5e325f5b508',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.7708333,1798218113519,'a3047de2f43149b8804cb5e325f5b508',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798218113519,'a3047de2f43149b8804cb5e325f5b508',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218113519,'a3047de2f43149b8804cb5e325f5b508',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',48.934,1798218113812,'a3047de2f43149b8804cb5e325f5b508',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.03394,1798218113812,'a3047de2f43149b8804cb5e325f5b508',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',163.49,1798218113812,'a3047de2f43149b8804cb5e325f5b508',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.577625,1798218113812,'a3047de2f43149b8804cb5e325f5b508',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9375,1798218113966,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798218113966,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218113966,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',48.699,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.03374,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',164.27,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.4347584,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',686.07,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0010452,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00018311,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.19247,1798218113989,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9375,1798218113991,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798218113991,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.6307633,1798218113991,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',5.519169e-08,1798218113991,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',1.2924e-06,1798218113991,'a3047de2f43149b8804cb5e325f5b508',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',47.425,1798218115081,'a52c9f5b2545492f92c937bb3620f85a',40,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.033727,1798218115081,'a52c9f5b2545492f92c937bb3620f85a',40,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',168.69,1798218115081,'a52c9f5b2545492f92c937bb3620f85a',40,0);
INSERT INTO "metrics" VALUES('train/loss',0.736112,1798218115081,'a52c9f5b2545492f92c937bb3620f85a',40,0);
INSERT INTO "metrics" VALUES('val_acc',0.8125,1798218115210,'a52c9f5b2545492f92c937bb3620f85a',48,0);
INSERT INTO "metrics" VALUES('epoch',0.0,1798218115210,'a52c9f5b2545492f92c937bb3620f85a',48,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218115210,'a52c9f5b2545492f92c937bb3620f85a',48,0);
INSERT INTO "metrics" VALUES('speed/step_ms',50.439,1798218115512,'a52c9f5b2545492f92c937bb3620f85a',80,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.034707,1798218115512,'a52c9f5b2545492f92c937bb3620f85a',80,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',158.61,1798218115512,'a52c9f5b2545492f92c937bb3620f85a',80,0);
INSERT INTO "metrics" VALUES('train/loss',0.5319836,1798218115512,'a52c9f5b2545492f92c937bb3620f85a',80,0);
INSERT INTO "metrics" VALUES('val_acc',0.9583333,1798218115672,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('epoch',1.0,1798218115672,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('val/samples',48.0,1798218115672,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('speed/step_ms',49.692,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('speed/data_wait',0.034606,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('speed/samples_per_s',160.99,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('train/loss',0.3620911,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('memory/host_mb',685.77,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('memory/weights_mb',0.00019073,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('memory/gradients_mb',0.00019073,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('memory/optimizer_mb',0.00019073,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('memory/peak_mb',0.0010452,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('memory/activations_mb',0.00018311,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('speed/warmup_s',0.18577,1798218115700,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('val/accuracy',0.9583333,1798218115702,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('train/samples',96.0,1798218115702,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('train/seconds',0.6329956,1798218115702,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('check/gradient_error',5.493179e-08,1798218115702,'a52c9f5b2545492f92c937bb3620f85a',96,0);
INSERT INTO "metrics" VALUES('speed/mfu',1.4971e-06,1798218115702,'a52c9f5b2545492f92c937bb3620f85a',96,0);
CREATE TABLE "model_definitions" (
	model_definition_id VARCHAR(36) NOT NULL, 
	name VARCHAR(255) NOT NULL, 
	secret_id VARCHAR(36), 
	provider VARCHAR(64) NOT NULL, 
	model_name VARCHAR(256) NOT NULL, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_definitions_pk PRIMARY KEY (model_definition_id), 
	CONSTRAINT fk_model_definitions_secret_id FOREIGN KEY(secret_id) REFERENCES secrets (secret_id) ON DELETE SET NULL, 
	CONSTRAINT uq_model_definitions_workspace_name UNIQUE (workspace, name)
);
CREATE TABLE "model_version_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	name VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_version_tag_pk PRIMARY KEY (workspace, "key", name, version), 
	CONSTRAINT fk_model_version_tags_model_versions FOREIGN KEY(workspace, name, version) REFERENCES model_versions (workspace, name, version) ON UPDATE CASCADE
);
CREATE TABLE "model_versions" (
	name VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	creation_time BIGINT, 
	last_updated_time BIGINT, 
	description VARCHAR(5000), 
	user_id VARCHAR(256), 
	current_stage VARCHAR(20), 
	source VARCHAR(500), 
	run_id VARCHAR(32), 
	status VARCHAR(20), 
	status_message VARCHAR(500), 
	run_link VARCHAR(500), 
	storage_location VARCHAR(500), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT model_version_pk PRIMARY KEY (workspace, name, version), 
	CONSTRAINT fk_model_versions_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON UPDATE CASCADE
);
CREATE TABLE online_scoring_configs (
	online_scoring_config_id VARCHAR(36) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	sample_rate FLOAT NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	filter_string TEXT, 
	CONSTRAINT online_scoring_config_pk PRIMARY KEY (online_scoring_config_id), 
	CONSTRAINT fk_online_scoring_configs_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE, 
	CONSTRAINT fk_online_scoring_configs_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id)
);
CREATE TABLE "params" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000) NOT NULL, 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT param_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid)
);
INSERT INTO "params" VALUES('recipe','custom','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('seed','0','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('max_steps','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('max_epochs','2','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('memory_budget','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('precision','fp32','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('channels_last','false','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('checkpointing','none','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('batch_size','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('micro_batch_size','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('compile','none','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('fused_optimizer','false','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('cudnn_benchmark','true','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('attention','auto','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('allocator','default','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('threads','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('accelerator','cpu','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('devices','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('num_nodes','1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('strategy','ddp','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('tensor_parallel','1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('loader','torch','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('workers','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('prefetch','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('cache','none','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.precision','fp32','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.channels_last','false','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.checkpointing','none','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.batch_size','8','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.compile','none','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.attention','auto','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.allocator','default','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.threads','2','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.accelerator','cpu','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.devices','1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.num_nodes','1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.strategy','ddp','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.loader','torch','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.workers','0','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.prefetch','null','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('applied.cache','none','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "params" VALUES('recipe','custom','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('seed','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('max_steps','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('max_epochs','2','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('memory_budget','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('precision','fp32','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('channels_last','false','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('checkpointing','none','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('batch_size','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('micro_batch_size','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('compile','none','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('fused_optimizer','false','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('cudnn_benchmark','true','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('attention','auto','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('allocator','default','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('threads','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('accelerator','cpu','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('devices','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('num_nodes','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('strategy','ddp','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('tensor_parallel','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('loader','torch','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('workers','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('prefetch','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('cache','none','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.precision','fp32','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.channels_last','false','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.checkpointing','none','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.batch_size','8','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.micro_batch_size','8','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.compile','none','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.attention','auto','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.allocator','default','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.threads','2','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.accelerator','cpu','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.devices','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.num_nodes','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.strategy','ddp','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.loader','torch','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.workers','0','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.prefetch','null','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('applied.cache','none','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "params" VALUES('recipe','custom','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('seed','0','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('max_steps','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('max_epochs','2','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('memory_budget','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('precision','fp32','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('channels_last','false','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('checkpointing','none','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('batch_size','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('micro_batch_size','4','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('compile','none','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('fused_optimizer','false','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('cudnn_benchmark','true','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('attention','auto','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('allocator','default','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('threads','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('accelerator','cpu','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('devices','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('num_nodes','1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('strategy','ddp','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('tensor_parallel','1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('loader','torch','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('workers','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('prefetch','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('cache','none','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.precision','fp32','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.channels_last','false','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.checkpointing','none','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.batch_size','8','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.micro_batch_size','4','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.compile','none','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.attention','auto','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.allocator','default','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.threads','2','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.accelerator','cpu','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.devices','1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.num_nodes','1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.strategy','ddp','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.loader','torch','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.workers','0','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.prefetch','null','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('applied.cache','none','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "params" VALUES('recipe','custom','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('recipe.target','/project/project.py:build','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('seed','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('max_steps','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('max_epochs','2','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('memory_budget','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('precision','fp32','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('channels_last','false','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('checkpointing','none','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('batch_size','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('micro_batch_size','4','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('compile','none','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('fused_optimizer','false','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('cudnn_benchmark','true','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('attention','auto','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('allocator','default','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('threads','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('accelerator','cpu','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('devices','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('num_nodes','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('strategy','ddp','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('tensor_parallel','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('loader','torch','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('workers','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('prefetch','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('cache','none','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.precision','fp32','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.channels_last','false','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.checkpointing','none','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.batch_size','8','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.micro_batch_size','4','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.compile','none','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.fused_optimizer','false','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.cudnn_benchmark','false','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.attention','auto','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.allocator','default','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.threads','2','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.accelerator','cpu','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.devices','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.num_nodes','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.strategy','ddp','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.tensor_parallel','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.loader','torch','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.workers','0','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.prefetch','null','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "params" VALUES('applied.cache','none','a52c9f5b2545492f92c937bb3620f85a');
CREATE TABLE "registered_model_aliases" (
	alias VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_alias_pk PRIMARY KEY (workspace, name, alias), 
	CONSTRAINT fk_registered_model_aliases_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE "registered_model_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(5000), 
	name VARCHAR(256) NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_tag_pk PRIMARY KEY (workspace, "key", name), 
	CONSTRAINT fk_registered_model_tags_registered_models FOREIGN KEY(workspace, name) REFERENCES registered_models (workspace, name) ON UPDATE CASCADE
);
CREATE TABLE "registered_models" (
	name VARCHAR(256) NOT NULL, 
	creation_time BIGINT, 
	last_updated_time BIGINT, 
	description VARCHAR(5000), 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT registered_model_pk PRIMARY KEY (workspace, name)
);
CREATE TABLE review_queue_items (
	queue_id VARCHAR(36) NOT NULL, 
	item_type VARCHAR(16) NOT NULL, 
	item_id VARCHAR(50) NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	completed_by VARCHAR(250), 
	completed_time_ms BIGINT, 
	creation_time_ms BIGINT NOT NULL, 
	last_update_time_ms BIGINT NOT NULL, 
	CONSTRAINT review_queue_items_pk PRIMARY KEY (queue_id, item_id), 
	CONSTRAINT fk_review_queue_items_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queue_label_schemas (
	queue_id VARCHAR(36) NOT NULL, 
	schema_id VARCHAR(36) NOT NULL, 
	CONSTRAINT review_queue_label_schemas_pk PRIMARY KEY (queue_id, schema_id), 
	CONSTRAINT fk_review_queue_label_schemas_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queue_users (
	queue_id VARCHAR(36) NOT NULL, 
	user_id VARCHAR(250) NOT NULL, 
	CONSTRAINT review_queue_users_pk PRIMARY KEY (queue_id, user_id), 
	CONSTRAINT fk_review_queue_users_queue_id FOREIGN KEY(queue_id) REFERENCES review_queues (queue_id) ON DELETE CASCADE
);
CREATE TABLE review_queues (
	queue_id VARCHAR(36) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	name VARCHAR(250) NOT NULL, 
	queue_type VARCHAR(16) NOT NULL, 
	created_by VARCHAR(255), 
	creation_time_ms BIGINT NOT NULL, 
	last_update_time_ms BIGINT NOT NULL, 
	name_key VARCHAR(250) NOT NULL, 
	CONSTRAINT review_queues_pk PRIMARY KEY (queue_id), 
	CONSTRAINT fk_review_queues_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE, 
	CONSTRAINT uq_review_queues_experiment_name_key UNIQUE (experiment_id, name_key)
);
CREATE TABLE "runs" (
	run_uuid VARCHAR(32) NOT NULL, 
	name VARCHAR(250), 
	source_type VARCHAR(20), 
	source_name VARCHAR(500), 
	entry_point_name VARCHAR(50), 
	user_id VARCHAR(256), 
	status VARCHAR(9), 
	start_time BIGINT, 
	end_time BIGINT, 
	source_version VARCHAR(50), 
	lifecycle_stage VARCHAR(20), 
	artifact_uri VARCHAR(200), 
	experiment_id INTEGER, deleted_time BIGINT, 
	CONSTRAINT run_pk PRIMARY KEY (run_uuid), 
	CONSTRAINT runs_lifecycle_stage CHECK (lifecycle_stage IN ('active', 'deleted')), 
	CONSTRAINT source_type CHECK (source_type IN ('NOTEBOOK', 'JOB', 'LOCAL', 'UNKNOWN', 'PROJECT')), 
	FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CHECK (status IN ('SCHEDULED', 'FAILED', 'FINISHED', 'RUNNING', 'KILLED'))
);
INSERT INTO "runs" VALUES('8597ac07e1e5415ba68bc0826c1a190b','micro_batch_size=null seed=0','UNKNOWN','','','unknown','FINISHED',1798218106774,1798218111155,'','active','file:///project/mlartifacts/8597ac07e1e5415ba68bc0826c1a190b/artifacts',1,NULL);
INSERT INTO "runs" VALUES('bff3b8b6b1764783bce0c049a9087c5d','micro_batch_size=null seed=1','UNKNOWN','','','unknown','FINISHED',1798218111289,1798218112891,'','active','file:///project/mlartifacts/bff3b8b6b1764783bce0c049a9087c5d/artifacts',1,NULL);
INSERT INTO "runs" VALUES('a3047de2f43149b8804cb5e325f5b508','micro_batch_size=4 seed=0','UNKNOWN','','','unknown','FINISHED',1798218112981,1798218114579,'','active','file:///project/mlartifacts/a3047de2f43149b8804cb5e325f5b508/artifacts',1,NULL);
INSERT INTO "runs" VALUES('a52c9f5b2545492f92c937bb3620f85a','micro_batch_size=4 seed=1','UNKNOWN','','','unknown','FINISHED',1798218114661,1798218116419,'','active','file:///project/mlartifacts/a52c9f5b2545492f92c937bb3620f85a/artifacts',1,NULL);
CREATE TABLE scheduler_leases (
	lease_key VARCHAR(255) NOT NULL, 
	acquired_at BIGINT NOT NULL, 
	ttl_seconds INTEGER NOT NULL, 
	CONSTRAINT scheduler_leases_pk PRIMARY KEY (lease_key)
);
CREATE TABLE scorer_versions (
	scorer_id VARCHAR(36) NOT NULL, 
	scorer_version INTEGER NOT NULL, 
	serialized_scorer TEXT NOT NULL, 
	creation_time BIGINT, 
	CONSTRAINT scorer_version_pk PRIMARY KEY (scorer_id, scorer_version), 
	CONSTRAINT fk_scorer_versions_scorer_id FOREIGN KEY(scorer_id) REFERENCES scorers (scorer_id) ON DELETE CASCADE
);
CREATE TABLE scorers (
	experiment_id INTEGER NOT NULL, 
	scorer_name VARCHAR(256) NOT NULL, 
	scorer_id VARCHAR(36) NOT NULL, 
	CONSTRAINT scorer_pk PRIMARY KEY (scorer_id), 
	CONSTRAINT fk_scorers_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE "secrets" (
	secret_id VARCHAR(36) NOT NULL, 
	secret_name VARCHAR(255) NOT NULL, 
	encrypted_value BLOB NOT NULL, 
	wrapped_dek BLOB NOT NULL, 
	kek_version INTEGER NOT NULL, 
	masked_value VARCHAR(500) NOT NULL, 
	provider VARCHAR(64), 
	auth_config TEXT, 
	description TEXT, 
	created_by VARCHAR(255), 
	created_at BIGINT NOT NULL, 
	last_updated_by VARCHAR(255), 
	last_updated_at BIGINT NOT NULL, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT secrets_pk PRIMARY KEY (secret_id), 
	CONSTRAINT uq_secrets_workspace_secret_name UNIQUE (workspace, secret_name)
);
CREATE TABLE skill_aliases (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	alias VARCHAR(256) NOT NULL, 
	version INTEGER NOT NULL, 
	CONSTRAINT skill_aliases_pk PRIMARY KEY (workspace, organization, name, alias), 
	CONSTRAINT skill_aliases_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	CONSTRAINT skill_tags_pk PRIMARY KEY (workspace, organization, name, "key"), 
	CONSTRAINT skill_tags_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_version_tags (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	version INTEGER NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value TEXT, 
	CONSTRAINT skill_version_tags_pk PRIMARY KEY (workspace, organization, name, version, "key"), 
	CONSTRAINT skill_version_tags_version_fkey FOREIGN KEY(workspace, organization, name, version) REFERENCES skill_versions (workspace, organization, name, version) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skill_versions (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	version INTEGER NOT NULL, 
	source_type VARCHAR(20), 
	source VARCHAR(2048), 
	ref VARCHAR(2048), 
	subpath VARCHAR(2048), 
	digest VARCHAR(64), 
	status VARCHAR(20) DEFAULT 'active' NOT NULL, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT skill_versions_pk PRIMARY KEY (workspace, organization, name, version), 
	CONSTRAINT skill_versions_skill_fkey FOREIGN KEY(workspace, organization, name) REFERENCES skills (workspace, organization, name) ON DELETE CASCADE ON UPDATE CASCADE
);
CREATE TABLE skills (
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	organization VARCHAR(64) DEFAULT '' NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	description TEXT, 
	icons JSON, 
	search_text TEXT, 
	created_by VARCHAR(256), 
	last_updated_by VARCHAR(256), 
	created_at BIGINT NOT NULL, 
	last_updated_at BIGINT NOT NULL, 
	CONSTRAINT skills_pk PRIMARY KEY (workspace, organization, name)
);
CREATE TABLE span_metrics (
	trace_id VARCHAR(50) NOT NULL, 
	span_id VARCHAR(50) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT, 
	CONSTRAINT span_metrics_pk PRIMARY KEY (trace_id, span_id, "key"), 
	CONSTRAINT fk_span_metrics_span FOREIGN KEY(trace_id, span_id) REFERENCES spans (trace_id, span_id) ON DELETE CASCADE
);
CREATE TABLE "spans" (
	trace_id VARCHAR(50) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	span_id VARCHAR(50) NOT NULL, 
	parent_span_id VARCHAR(50), 
	name TEXT, 
	type VARCHAR(500), 
	status VARCHAR(50) NOT NULL, 
	start_time_unix_nano BIGINT NOT NULL, 
	end_time_unix_nano BIGINT, 
	duration_ns BIGINT GENERATED ALWAYS AS (end_time_unix_nano - start_time_unix_nano) STORED, 
	content TEXT NOT NULL, 
	input_cost FLOAT, 
	output_cost FLOAT, 
	total_cost FLOAT, 
	model_name VARCHAR(500), 
	model_provider VARCHAR(500), 
	CONSTRAINT spans_pk PRIMARY KEY (trace_id, span_id), 
	CONSTRAINT fk_spans_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id), 
	CONSTRAINT fk_spans_trace_id FOREIGN KEY(trace_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE sql_assessment_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	CONSTRAINT sql_assessment_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_span_cost_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	model_name VARCHAR(500), 
	model_provider VARCHAR(500), 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	CONSTRAINT sql_span_cost_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_trace_metric_daily_rollups (
	id INTEGER NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	metric_name VARCHAR(250) NOT NULL, 
	grouping_set VARCHAR(50) NOT NULL, 
	trace_status VARCHAR(50), 
	sample_count BIGINT NOT NULL, 
	sum_value FLOAT, 
	min_value FLOAT, 
	max_value FLOAT, 
	p50_value FLOAT, 
	p90_value FLOAT, 
	p99_value FLOAT, 
	CONSTRAINT sql_trace_metric_daily_rollups_pk PRIMARY KEY (id)
);
CREATE TABLE sql_trace_rollup_rebuild_queue (
	experiment_id INTEGER NOT NULL, 
	rollup_day DATE NOT NULL, 
	rollup_family VARCHAR(50) NOT NULL, 
	CONSTRAINT sql_trace_rollup_rebuild_queue_pk PRIMARY KEY (experiment_id, rollup_day, rollup_family)
);
CREATE TABLE "tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	run_uuid VARCHAR(32) NOT NULL, 
	CONSTRAINT tag_pk PRIMARY KEY ("key", run_uuid), 
	FOREIGN KEY(run_uuid) REFERENCES runs (run_uuid)
);
INSERT INTO "tags" VALUES('trainperf.task','train','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('version.python','3.11.7','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('version.torch','2.14.1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('version.dali','2.4.0','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('trainperf.format','1','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('status','ok','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('trainperf.trial','20261225-170146-d0c8f416','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261225-170146-d0c8f416','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('trainperf.host','host','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=null seed=0','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.2009765, 0.7708333], [96.0, 0.3214053, 0.9375]], "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}}','8597ac07e1e5415ba68bc0826c1a190b');
INSERT INTO "tags" VALUES('trainperf.task','train','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('version.python','3.11.7','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('version.torch','2.14.1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('version.dali','2.4.0','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('trainperf.format','1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('status','ok','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('trainperf.trial','20261225-170151-4ca5dccb','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261225-170151-4ca5dccb','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('trainperf.host','host','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=null seed=1','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.22693, 0.8125], [96.0, 0.4127013, 0.9583333]], "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}}','bff3b8b6b1764783bce0c049a9087c5d');
INSERT INTO "tags" VALUES('trainperf.task','train','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('version.python','3.11.7','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('version.torch','2.14.1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('version.dali','2.4.0','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('trainperf.format','1','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('status','ok','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('trainperf.trial','20261225-170152-3d45e299','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261225-170152-3d45e299','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('trainperf.host','host','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=4 seed=0','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.3342128, 0.7708333], [96.0, 0.6307633, 0.9375]], "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}}','a3047de2f43149b8804cb5e325f5b508');
INSERT INTO "tags" VALUES('trainperf.task','train','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('hardware','2 x AMD EPYC','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('version.python','3.11.7','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('version.trainperf','0.1.0','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('version.torch','2.14.1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('version.torchvision','0.29.1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('version.lightning','2.6.6','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('version.dali','2.4.0','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('trainperf.format','1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('status','ok','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('trainperf.trial','20261225-170154-169e8520','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('trainperf.folder','/project/trainperf-runs/20261225-170154-169e8520','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('trainperf.host','host','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('mlflow.runName','micro_batch_size=4 seed=1','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('notes','Steps timed after the warm-up: 9. Train for longer before trusting the speed.','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('no_effect','cudnn_benchmark: cuDNN runs on CUDA devices only','a52c9f5b2545492f92c937bb3620f85a');
INSERT INTO "tags" VALUES('trainperf.summary','{"metric": "val/accuracy", "goal": "max", "curve": [[48.0, 0.331293, 0.8125], [96.0, 0.6329956, 0.9583333]], "no_effect": {"cudnn_benchmark": "cuDNN runs on CUDA devices only"}}','a52c9f5b2545492f92c937bb3620f85a');
CREATE TABLE "trace_info" (
	request_id VARCHAR(50) NOT NULL, 
	experiment_id INTEGER NOT NULL, 
	timestamp_ms BIGINT NOT NULL, 
	execution_time_ms BIGINT, 
	status VARCHAR(50) NOT NULL, 
	client_request_id VARCHAR(50), 
	request_preview VARCHAR(1000), 
	response_preview VARCHAR(1000), 
	db_payload_generation INTEGER DEFAULT '0' NOT NULL, trace_name VARCHAR(4096), session_id VARCHAR(250), input_tokens BIGINT, output_tokens BIGINT, total_tokens BIGINT, cache_read_input_tokens BIGINT, cache_creation_input_tokens BIGINT, cache_creation_input_tokens_above_1hr BIGINT, input_cost FLOAT, output_cost FLOAT, total_cost FLOAT, 
	CONSTRAINT trace_info_pk PRIMARY KEY (request_id), 
	CONSTRAINT fk_trace_info_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiments (experiment_id) ON DELETE CASCADE
);
CREATE TABLE trace_metrics (
	request_id VARCHAR(50) NOT NULL, 
	"key" VARCHAR(250) NOT NULL, 
	value FLOAT, 
	CONSTRAINT trace_metrics_pk PRIMARY KEY (request_id, "key"), 
	CONSTRAINT fk_trace_metrics_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE "trace_request_metadata" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	request_id VARCHAR(50) NOT NULL, 
	CONSTRAINT trace_request_metadata_pk PRIMARY KEY ("key", request_id), 
	CONSTRAINT fk_trace_request_metadata_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE "trace_tags" (
	"key" VARCHAR(250) NOT NULL, 
	value VARCHAR(8000), 
	request_id VARCHAR(50) NOT NULL, 
	CONSTRAINT trace_tag_pk PRIMARY KEY ("key", request_id), 
	CONSTRAINT fk_trace_tags_request_id FOREIGN KEY(request_id) REFERENCES trace_info (request_id) ON DELETE CASCADE
);
CREATE TABLE webhook_events (
	webhook_id VARCHAR(256) NOT NULL, 
	entity VARCHAR(50) NOT NULL, 
	action VARCHAR(50) NOT NULL, 
	CONSTRAINT webhook_event_pk PRIMARY KEY (webhook_id, entity, action), 
	FOREIGN KEY(webhook_id) REFERENCES webhooks (webhook_id) ON DELETE cascade
);
CREATE TABLE "webhooks" (
	webhook_id VARCHAR(256) NOT NULL, 
	name VARCHAR(256) NOT NULL, 
	description VARCHAR(1000), 
	url VARCHAR(500) NOT NULL, 
	status VARCHAR(20) DEFAULT 'ACTIVE' NOT NULL, 
	secret VARCHAR(1000), 
	creation_timestamp BIGINT, 
	last_updated_timestamp BIGINT, 
	deleted_timestamp BIGINT, 
	workspace VARCHAR(63) DEFAULT 'default' NOT NULL, 
	CONSTRAINT webhook_pk PRIMARY KEY (webhook_id)
);
CREATE TABLE workspaces (
	name VARCHAR(63) NOT NULL, 
	description TEXT, 
	default_artifact_root TEXT, trace_archival_location TEXT, trace_archival_retention VARCHAR(32), 
	CONSTRAINT workspaces_pk PRIMARY KEY (name)
);
INSERT INTO "workspaces" VALUES('default','Default workspace for legacy resources',NULL,NULL,NULL);
CREATE INDEX index_metrics_run_uuid ON metrics (run_uuid);
CREATE INDEX index_latest_metrics_run_uuid ON latest_metrics (run_uuid);
CREATE INDEX index_inputs_input_uuid ON inputs (input_uuid);
CREATE INDEX index_inputs_destination_type_destination_id_source_type ON inputs (destination_type, destination_id, source_type);
CREATE INDEX index_params_run_uuid ON params (run_uuid);
CREATE INDEX index_trace_tags_request_id ON trace_tags (request_id);
CREATE INDEX index_trace_request_metadata_request_id ON trace_request_metadata (request_id);
CREATE INDEX index_tags_run_uuid ON tags (run_uuid);
CREATE INDEX index_datasets_dataset_uuid ON datasets (dataset_uuid);
CREATE INDEX index_datasets_experiment_id_dataset_source_type ON datasets (experiment_id, dataset_source_type);
CREATE INDEX index_logged_model_metrics_model_id ON logged_model_metrics (model_id);
CREATE INDEX index_entity_associations_association_id ON entity_associations (association_id);
CREATE INDEX index_entity_associations_reverse_lookup ON entity_associations (destination_type, destination_id, source_type, source_id);
CREATE INDEX idx_webhook_events_entity ON webhook_events (entity);
CREATE INDEX idx_webhook_events_action ON webhook_events (action);
CREATE INDEX idx_webhook_events_entity_action ON webhook_events (entity, action);
CREATE UNIQUE INDEX index_scorers_experiment_id_scorer_name ON scorers (experiment_id, scorer_name);
CREATE INDEX index_scorer_versions_scorer_id ON scorer_versions (scorer_id);
CREATE INDEX index_evaluation_dataset_tags_dataset_id ON evaluation_dataset_tags (dataset_id);
CREATE INDEX index_evaluation_dataset_records_dataset_id ON evaluation_dataset_records (dataset_id);
CREATE INDEX index_endpoint_model_mappings_endpoint_id ON endpoint_model_mappings (endpoint_id);
CREATE INDEX index_endpoint_model_mappings_model_definition_id ON endpoint_model_mappings (model_definition_id);
CREATE INDEX index_endpoint_tags_endpoint_id ON endpoint_tags (endpoint_id);
CREATE INDEX index_trace_metrics_request_id ON trace_metrics (request_id);
CREATE UNIQUE INDEX unique_endpoint_model_linkage_mapping ON endpoint_model_mappings (endpoint_id, model_definition_id, linkage_type);
CREATE INDEX index_span_metrics_trace_id_span_id ON span_metrics (trace_id, span_id);
CREATE INDEX index_evaluation_datasets_name ON evaluation_datasets (name);
CREATE INDEX index_evaluation_datasets_created_time ON evaluation_datasets (created_time);
CREATE INDEX idx_webhooks_name ON webhooks (name);
CREATE INDEX idx_webhooks_status ON webhooks (status);
CREATE TRIGGER prevent_secrets_aad_mutation
BEFORE UPDATE ON secrets
FOR EACH ROW
WHEN OLD.secret_id != NEW.secret_id OR OLD.secret_name != NEW.secret_name
BEGIN
    SELECT RAISE(ABORT, 'secret_id and secret_name are immutable (used as AAD in encryption)');
END;
CREATE INDEX index_model_definitions_secret_id ON model_definitions (secret_id);
CREATE INDEX index_model_definitions_provider ON model_definitions (provider);
CREATE INDEX index_jobs_name_status_creation_time ON jobs (job_name, workspace, status, creation_time);
CREATE INDEX idx_experiments_workspace ON experiments (workspace);
CREATE INDEX idx_registered_models_workspace ON registered_models (workspace);
CREATE INDEX idx_experiments_workspace_creation_time ON experiments (workspace, creation_time);
CREATE INDEX idx_evaluation_datasets_workspace ON evaluation_datasets (workspace);
CREATE INDEX idx_webhooks_workspace ON webhooks (workspace);
CREATE INDEX idx_secrets_workspace ON secrets (workspace);
CREATE INDEX idx_endpoints_workspace ON endpoints (workspace);
CREATE INDEX idx_model_definitions_workspace ON model_definitions (workspace);
CREATE INDEX idx_budget_policies_workspace ON budget_policies (workspace);
CREATE INDEX index_issues_experiment_id ON issues (experiment_id);
CREATE INDEX index_issues_source_run_id ON issues (source_run_id);
CREATE INDEX index_issues_status ON issues (status);
CREATE INDEX index_metrics_run_uuid_key_step ON metrics (run_uuid, "key", step);
CREATE INDEX idx_guardrails_workspace ON guardrails (workspace);
CREATE INDEX idx_guardrails_scorer ON guardrails (scorer_id, scorer_version);
CREATE INDEX idx_guardrail_configs_endpoint_id ON guardrail_configs (endpoint_id);
CREATE INDEX idx_guardrail_configs_guardrail_id ON guardrail_configs (guardrail_id);
CREATE INDEX idx_model_version_tags_workspace_name_version ON model_version_tags (workspace, name, version);
CREATE INDEX idx_registered_model_tags_workspace_name ON registered_model_tags (workspace, name);
CREATE INDEX index_label_schemas_experiment_id ON label_schemas (experiment_id);
CREATE INDEX index_review_queues_experiment_id ON review_queues (experiment_id);
CREATE INDEX index_review_queue_users_user_id ON review_queue_users (user_id);
CREATE INDEX index_review_queue_items_queue_id_status ON review_queue_items (queue_id, status);
CREATE INDEX index_review_queue_items_item_id ON review_queue_items (item_id);
CREATE INDEX index_review_queue_label_schemas_schema_id ON review_queue_label_schemas (schema_id);
CREATE INDEX idx_mcp_server_versions_latest ON mcp_server_versions (workspace, name, status, version_major DESC, version_minor DESC, version_patch DESC);
CREATE INDEX ix_mcp_access_endpoints_server_name ON mcp_access_endpoints (workspace, server_name);
CREATE INDEX ix_mcp_access_endpoints_version ON mcp_access_endpoints (workspace, server_name, server_version);
CREATE INDEX ix_mcp_access_endpoints_alias ON mcp_access_endpoints (workspace, server_name, server_alias);
CREATE INDEX idx_budget_policies_target_value ON budget_policies (target_value);
CREATE INDEX index_trace_info_experiment_id_timestamp_ms ON trace_info (experiment_id, timestamp_ms);
CREATE INDEX index_trace_info_timestamp_ms_request_id ON trace_info (timestamp_ms, request_id);
CREATE INDEX index_assessments_assessment_type ON assessments (assessment_type);
CREATE INDEX index_assessments_trace_id_created_timestamp ON assessments (trace_id, created_timestamp);
CREATE INDEX index_assessments_last_updated_timestamp ON assessments (last_updated_timestamp);
CREATE INDEX index_assessments_run_id_created_timestamp ON assessments (run_id, created_timestamp);
CREATE INDEX index_spans_experiment_id_start_time ON spans (experiment_id, start_time_unix_nano);
CREATE INDEX index_spans_experiment_id_type_status ON spans (experiment_id, type, status);
CREATE INDEX index_spans_experiment_id_status_type ON spans (experiment_id, status, type);
CREATE INDEX index_spans_experiment_id_duration ON spans (experiment_id, duration_ns);
CREATE INDEX index_trace_info_experiment_id_session_id ON trace_info (experiment_id, session_id);
CREATE INDEX idx_trace_rollups_lookup ON sql_trace_metric_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set, trace_status);
CREATE INDEX idx_span_cost_rollups_lookup ON sql_span_cost_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set, model_name, model_provider);
CREATE INDEX idx_assessment_rollups_lookup ON sql_assessment_daily_rollups (experiment_id, rollup_day, metric_name, grouping_set);
CREATE INDEX idx_spans_cost_trace_time_cover ON spans (trace_id, start_time_unix_nano);
CREATE INDEX idx_spans_cost_exp_time_cover ON spans (experiment_id, start_time_unix_nano);
CREATE INDEX idx_assessments_exp_trace_ts ON assessments (experiment_id, trace_timestamp_ms);
CREATE INDEX idx_assessments_exp_trace_ts_name ON assessments (experiment_id, trace_timestamp_ms, name);
CREATE INDEX idx_assessments_exp_name_valid ON assessments (experiment_id, name, valid);
CREATE INDEX index_job_locks_job_id ON job_locks (job_id);
CREATE INDEX index_jobs_status_lease_expires_at ON jobs (status, lease_expires_at);
CREATE INDEX ix_skill_versions_latest_lookup ON skill_versions (workspace, organization, name, status, version);
CREATE INDEX ix_skill_versions_digest ON skill_versions (workspace, organization, name, digest);
CREATE INDEX index_issues_experiment_last_seen ON issues (experiment_id, last_seen_timestamp);
CREATE INDEX index_issues_experiment_updated ON issues (experiment_id, last_updated_timestamp);
CREATE INDEX index_issue_categories_hash ON issue_categories (category_hash);
COMMIT;
